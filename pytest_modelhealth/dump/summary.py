from pytest_modelhealth.dump.export import Statistics, write_totals
from pytest_modelhealth.dump.export import collect_statistics as collect

__all__ = ["Statistics", "collect", "write_totals"]
