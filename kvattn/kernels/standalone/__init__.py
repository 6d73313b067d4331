"""Kernels that belong to no backend, for `kvattn.ops` and `merge_states`."""
