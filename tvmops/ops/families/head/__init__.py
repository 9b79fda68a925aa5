"""What the operators of a language model's head share. They make its logits a chunk of rows at a time."""
