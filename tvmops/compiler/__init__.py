"""Turn a compute, a schedule and its knobs into an artifact. A call imports it only when the cache misses."""
