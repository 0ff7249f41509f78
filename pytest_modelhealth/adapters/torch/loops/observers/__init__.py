"""What the checks of a training loop measure. Each `Observer` in a file here is run."""
