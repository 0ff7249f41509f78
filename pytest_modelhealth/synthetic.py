"""Recipes for synthetic batches, drawn from the run's seed when the run starts."""

from pytest_modelhealth.spec.synthetic import (
    docs,
    graphs,
    images,
    labels,
    normal,
    series,
    tokens,
    uniform,
)

__all__ = ["docs", "graphs", "images", "labels", "normal", "series", "tokens", "uniform"]
