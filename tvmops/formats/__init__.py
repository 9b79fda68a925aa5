"""What is stored: entries and plans, artifacts, manifests, tuning logs and workload files."""
