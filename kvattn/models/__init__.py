"""Reads a model's attention from its Hugging Face config."""
