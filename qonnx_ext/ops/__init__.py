"""What operators mean: evaluation, shapes, quantizers, data movement and integer ranges."""
