"""Deals a step's work to the kernels, on the device."""
