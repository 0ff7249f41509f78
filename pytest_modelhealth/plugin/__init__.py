"""The pytest adapter: marker, fixtures, flags and summary."""
