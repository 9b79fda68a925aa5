"""One suite for each operator, in a module of the same name."""
