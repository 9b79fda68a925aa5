"""Find a compiled kernel, load it and launch it. Nothing here imports TVM until the cache misses."""
