"""Test equipment: a CUDA driver that runs generated CUDA C on the CPU, under the product's own launch code.

It finds out-of-bounds, freed and misaligned accesses, barriers that only some threads reach, and most missing ones.
Each instruction that a kernel writes as assembly has a model: approximations err as far as they may, and an
asynchronous copy lands only at its wait.

It does not model timing, true concurrency or the rounding of tensor cores, and it does not run the cubin.
"""
