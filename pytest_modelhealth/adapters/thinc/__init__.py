"""Trains and records Thinc models and spaCy components."""
