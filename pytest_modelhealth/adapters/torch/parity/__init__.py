"""The comparisons of `compare=` that run on copies of a model: all but `training`."""
