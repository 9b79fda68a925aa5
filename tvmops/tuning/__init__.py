"""Search the templates' knobs for a user's own workloads and device."""
