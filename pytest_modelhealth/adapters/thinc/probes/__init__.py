"""Further passes that write the same entries into the dump as the torch probes do."""
