"""Findings and tables, rendered for people and for tools."""
