"""Calls on PyTorch's ``DTensor``. Each process runs the operator on its own shards, and they exchange a few numbers."""
