"""What ``make gpu-budget`` counts, with no GPU."""
