import gc

import torch

from pytest_modelhealth import record
from pytest_modelhealth.adapters.torch.loops.observer import Observer
from tests.support.loops import loss_of, mlp, train


def test_an_observer_hears_the_recorded_steps_and_none_of_the_probes():
    heard = []

    class Diary(Observer):
        kinds = ("not-updated",)

        def call_done(self, call, output):
            heard.append("train" if call.has_gradients else "eval")

        def backward_done(self, roots):
            heard.append("backward")

        def after_update(self, optimizer, *, was_skipped):
            heard.append("step")

        def finish(self):
            heard.append("end")

    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with record(model, steps=2):
        train(model, 1, optimizer)
        with torch.no_grad():
            loss_of(model)
        train(model, 4, optimizer)
    del Diary
    gc.collect()
    assert heard == ["train", "backward", "step", "eval", "train", "backward", "step", "end"]
