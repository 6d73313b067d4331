"""Paged storage and its allocator. Nothing here launches a kernel of ours."""
