"""The commands of `python -m kvattn`."""
