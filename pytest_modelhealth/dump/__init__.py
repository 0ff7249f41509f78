"""The record of a run, in memory and on disk. It needs numpy and no framework."""
