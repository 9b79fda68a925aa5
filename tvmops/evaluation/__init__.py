"""References, test cases, workloads and peers: what `verify` and `bench` run."""
