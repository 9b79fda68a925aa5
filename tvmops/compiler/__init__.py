"""Turn a compute, a schedule and its knobs into an artifact. Imported only when the cache misses."""
