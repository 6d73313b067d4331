"""Latent attention for Hopper, whose 512 sums for each row are more than one warpgroup holds."""
