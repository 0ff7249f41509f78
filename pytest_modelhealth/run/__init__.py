"""Joins options, backends, checks and results into one run."""
