"""Scale propagation: tensors as functions of integer tensors, and one rule per operator family."""
