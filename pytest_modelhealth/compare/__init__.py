"""Comparing two passes by value, in numpy: how far apart they are, and where they part."""
