"""Latent attention (MLA) in vLLM, which runs it in two ways.

Absorbed: queries are projected into the latent space, and attend to the cache as it is stored.
Expanded: latents are projected into keys and values for each head. That costs less for a long prompt.
"""
