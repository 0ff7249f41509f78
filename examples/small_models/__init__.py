"""The models that the examples test."""
