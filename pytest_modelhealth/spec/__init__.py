"""What the user asked for: options, configs and synthetic data."""
