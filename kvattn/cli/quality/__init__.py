"""`python -m kvattn quality`: what summary decode and compact caches cost a model, on the user's own text."""
