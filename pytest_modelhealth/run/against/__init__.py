"""The other side of `--modelhealth-against`: a past commit, checked out and made runnable."""
