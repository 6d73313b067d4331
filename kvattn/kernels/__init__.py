"""Triton and Gluon kernels, one to a file with its launcher. They take tensors, and know no spec or plan."""
