"""From a config file or mapping to options, with a loader for each format."""
