"""Decode from a compact cache on Hopper, where unpacking must keep up with the memory."""
