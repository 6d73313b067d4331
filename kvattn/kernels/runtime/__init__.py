"""Compiling and launching: the GPU, the constants of a kernel, and its settings."""
