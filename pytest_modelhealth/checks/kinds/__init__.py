"""One file for each kind of finding: its facts, its probe, its judgement and its hints."""
