"""Telling users what stays on floats or off the hardware, why, and what to change."""
