"""Measurements beyond the statistics. Each writes plain numbers into `Header.probes`."""
