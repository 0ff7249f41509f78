"""From a dump to findings. Backends measure; checks judge."""
