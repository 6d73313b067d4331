"""What the attention kernels share: each module is one idea, applied to a tile."""
