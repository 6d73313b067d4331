"""Summary decode: build the summaries, score them, and select blocks for the decode kernel to attend."""
