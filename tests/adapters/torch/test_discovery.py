"""Models and optimizers are found from what the running code holds, not by scanning the heap."""

import copy
import gc
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pytest_modelhealth import examine, record
from pytest_modelhealth.adapters.torch.loops import discovery


class System(nn.Module):
    """It is never called itself."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)


def trainer():
    system = System()
    optimizer = torch.optim.SGD(system.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        system.head(system.body(torch.randn(8, 4))).square().mean().backward()
        optimizer.step()

    return SimpleNamespace(parts={"steps": [step]})


def fit(made):
    for _ in range(3):
        made.parts["steps"][0]()


@pytest.fixture
def no_heap_scan(monkeypatch):
    for name in ("get_objects", "get_referrers", "collect"):
        monkeypatch.setattr(gc, name, lambda *_, name=name: pytest.fail(f"gc.{name} was called"))


def test_a_function_that_builds_its_model_needs_no_scan(no_heap_scan):
    run = examine(train=lambda: fit(trainer()))._record.header.run
    assert (run.models, run.reinitialised) == ({"": "System"}, True)


def test_an_older_optimizer_deep_in_a_closure_is_found_before_its_first_step(no_heap_scan):
    made = trainer()
    with record() as recording:
        fit(made)
    assert len(recording.health.activation_rms("body")["body"]) == 3


def test_a_cached_model_was_not_built_under_the_seed(no_heap_scan):
    cached = cache(trainer)
    cached()
    assert not examine(train=lambda: fit(cached()))._record.header.run.reinitialised


def test_copies_count_as_new_modules():
    old, new = System(), discovery.NewModules()
    with new.noted():
        copied = copy.deepcopy(old)
    assert (id(old) in new, id(copied) in new) == (False, True)


def test_a_model_that_only_a_library_holds_is_still_found(monkeypatch):
    monkeypatch.setattr(torch, "hidden_model", System(), raising=False)
    held = discovery.parameter_ids(torch.hidden_model)
    assert discovery.find_models(held, None, ()) == [torch.hidden_model]
