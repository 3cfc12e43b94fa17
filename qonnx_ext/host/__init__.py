"""The host's program: what happens to the data before and behind the hardware."""
