"""kvattn inside other engines. Each package here imports its own engine, and only kvattn's public API."""
