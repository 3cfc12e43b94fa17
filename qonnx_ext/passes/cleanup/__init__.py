"""Static shapes, folded constants and transposes, and the removal of what does nothing."""
