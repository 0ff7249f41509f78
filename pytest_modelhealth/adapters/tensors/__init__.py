"""Measuring and comparing tensors, for every backend. Arrays come here as torch tensors."""
