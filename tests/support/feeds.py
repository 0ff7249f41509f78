"""Runs a `Feed` for one batch, and builds small models around a function."""

from types import SimpleNamespace

from torch import nn

from pytest_modelhealth.adapters.torch.feeding import Feed
from pytest_modelhealth.spec.options import Options


def fed(model, **options):
    inferred = {}
    feed = Feed(model, Options(**options), "cpu", inferred)
    batch = feed.batch(0)
    output = feed.forward(model, batch)
    loss = feed.loss(output, batch)
    return SimpleNamespace(feed=feed, batch=batch, output=output, loss=loss, inferred=inferred)


def module(forward, **layers):
    """A module with these layers, whose `forward` is the function, with its signature."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model
