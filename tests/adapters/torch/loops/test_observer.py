import copy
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


def test_observers_change_no_bit_of_a_loop_that_uses_all_that_they_watch():
    def loop():
        torch.manual_seed(0)
        encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        model = torch.nn.Sequential(encoder, torch.nn.Flatten(), torch.nn.BatchNorm1d(32))
        average, optimizer = copy.deepcopy(model).eval(), torch.optim.Adam(model.parameters())
        schedule, seen = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 8), []
        for _epoch in range(2):
            for _ in range(4):
                optimizer.zero_grad()
                model(torch.randn(6, 4, 8)).abs().mean().backward()
                seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
                optimizer.step()
                schedule.step()
                with torch.no_grad():
                    for slow, live in zip(average.parameters(), model.parameters(), strict=True):
                        slow.lerp_(live, 0.1)
                    seen += [one(torch.randn(6, 4, 8)) for one in (average, model, average)]
        return [*seen, *model.state_dict().values()]

    plain = loop()
    with record(steps=2):
        watched = loop()
    assert all(map(torch.equal, plain, watched))
