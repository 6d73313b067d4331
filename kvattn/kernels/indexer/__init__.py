"""The kernels of `ops.pick_keys`: find each token's keys, score them, and list the best. `turns.py` launches them."""
