"""One entry for each `model_type`: the keys that its code in transformers reads, and their defaults.

`tests/models/test_sweep.py` holds every entry to that code.
"""

from kvattn.models.families import early, hybrid, latent, llamas, windowed

FAMILIES = llamas.FAMILIES | windowed.FAMILIES | hybrid.FAMILIES | latent.FAMILIES | early.FAMILIES
