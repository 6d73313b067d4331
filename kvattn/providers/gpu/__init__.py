"""The providers that launch kvattn's own kernels. Importing any of them imports Triton."""
