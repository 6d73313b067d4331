"""Other libraries' APIs, over kvattn."""
