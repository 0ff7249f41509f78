"""Frameworks: build a model, step it, and measure it into a dump."""
