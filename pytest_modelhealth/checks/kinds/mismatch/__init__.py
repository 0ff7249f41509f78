"""Two routes through one model that should agree, and do not."""

KIND = "mismatch"
