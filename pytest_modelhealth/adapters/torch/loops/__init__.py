"""Records a training loop that is the user's own, by listening to torch as it runs."""
