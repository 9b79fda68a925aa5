"""What the operators of one kind share."""
