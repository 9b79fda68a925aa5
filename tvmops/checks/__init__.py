"""References and cases, in a module of the same name for each operator, and the comparison with them."""
