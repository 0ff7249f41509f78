"""Baselines, the alignment of layers across a change, and the drift between the two."""
