"""Lets the user's training code run, and then ends its processes and puts back its files."""
