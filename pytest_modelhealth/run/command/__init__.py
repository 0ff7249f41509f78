"""Records a command line: the launching side, and the side that runs in its processes."""
