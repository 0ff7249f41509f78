from pytest_modelhealth.dump.watchpoints import NO_PREVIOUS_STEP, Hits, WatchpointHit, table

__all__ = ["NO_PREVIOUS_STEP", "Hits", "WatchpointHit", "table"]
