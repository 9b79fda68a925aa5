"""References, test cases, benchmarks and peers: what `verify` and `bench` run."""
