"""The statistics of every step: activations, gradients, weights and updates."""
