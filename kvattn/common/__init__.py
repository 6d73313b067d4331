"""What every other folder uses: the limits, argument checks, and handles for `torch.compile`."""
