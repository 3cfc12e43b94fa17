"""Quantizers and layers in the form that FINN expects."""
