"""Build bundles: kernels compiled ahead of time, which run without TVM or a C compiler."""
