"""Marks a built-in loader, backend or check as an implementation of one of `hookspecs`."""

import pluggy

# The project name is pytest's, so one implementation serves under pytest and outside it.
hookimpl = pluggy.HookimplMarker("pytest")
