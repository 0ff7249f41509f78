"""Format version 1 of a dump folder, as docs/dump-format.md describes it."""
