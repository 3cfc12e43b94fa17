"""What other tools write for quantizers and layers becomes Quant, Q/DQ and float operators."""
