"""Each mistake round `optimizer.step()` is named with its line, and what is meant is left alone."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, lr_scheduler, swa_utils

from pytest_modelhealth import examine, record
from tests.support.loops import batch, loss_of, mlp, train

KIND = "optimizer-misuse"


def judged(loop, *args, steps=3):
    return examine(train=lambda: loop(*args), steps=steps)


def assert_found(health, words, line):
    assert [(one.kind, one.layer) for one in health.findings] == [(KIND, "optimizer")]
    assert words in health.findings[0].message
    assert line in health.findings[0].source


def notes(health):
    assert not health.findings
    return " ".join(one.message for one in health.notes if one.kind == KIND)


def gan(clears_late, detaches=True):
    maker, critic = mlp(8, 8), mlp(8, 1, seed=1)
    for_maker, for_critic = Adam(maker.parameters()), Adam(critic.parameters())
    for step in range(9):
        fake = maker(torch.randn(32, 8))
        if clears_late != "critic":
            for_critic.zero_grad()
        scores = critic(batch(seed=step)[0]), critic(fake.detach() if detaches else fake)
        critic_loss = (F.softplus(-scores[0]) + F.softplus(scores[1])).mean()
        critic_loss.backward()
        for_critic.step()
        for_critic.zero_grad()
        if clears_late != "maker":
            for_maker.zero_grad()
        maker_loss = F.softplus(-critic(maker(torch.randn(32, 8)))).mean()
        maker_loss.backward()
        for_maker.step()
        for_maker.zero_grad()


def test_gradients_left_by_the_other_model():
    assert_found(judged(gan, "critic"), "left over", "critic_loss.backward()")
    assert_found(judged(gan, "maker", False), "left over", "maker_loss.backward()")
    assert not notes(judged(gan, "maker"))
    assert not notes(judged(gan, None, False))


@pytest.mark.parametrize("heads_are_two", [True, False])
def test_an_encoder_may_gather_the_gradients_of_several_passes(heads_are_two):
    def loop():
        encoder, first, second = mlp(8, 8), mlp(seed=1), mlp(seed=2)
        slow = Adam(encoder.parameters())
        heads = [(head, Adam(head.parameters())) for head in (first, second)[: 1 + heads_are_two]]
        for step in range(9):
            slow.zero_grad()
            for head, optimizer in (heads[0], heads[-1]):
                optimizer.zero_grad()
                loss_of(lambda x, head=head: head(encoder(x)), step).backward()
                optimizer.step()
            slow.step()

    assert ("both losses" in notes(judged(loop))) == heads_are_two


@pytest.mark.parametrize("clears", ["each pass", "each step", "after an attack"])
def test_micro_batches_that_are_thrown_away(clears):
    def loop():
        model = mlp()
        optimizer = Adam(model.parameters())
        for step in range(20):
            if clears != "each step" or not step % 2:
                optimizer.zero_grad()
            x, y = batch(seed=step)
            F.cross_entropy(model(x.requires_grad_("attack" in clears)), y).backward()
            if step % 2:
                optimizer.step()

    if clears == "each pass":
        assert_found(judged(loop), "only the last", "backward()")
    else:
        assert not notes(judged(loop))


def test_a_loop_may_gather_the_gradients_itself():
    def loop():
        model = mlp()
        optimizer = Adam(model.parameters())
        for step in range(9):
            parts = []
            for task in range(2):
                optimizer.zero_grad()
                loss_of(model, 2 * step + task).backward()
                parts.append([one.grad for one in model.parameters()])
            for one, first, second in zip(model.parameters(), *parts, strict=True):
                one.grad = first + second
            optimizer.step()

    assert not notes(judged(loop))


def test_a_step_that_goes_round_the_scaler():
    def loop():
        model, scaler = mlp(), torch.amp.GradScaler("cpu")
        optimizer = Adam(model.parameters())
        for step in range(9):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            optimizer.step()

    assert_found(judged(loop), "still carry a loss scale", "optimizer.step()")


def clipping(when, clip=clip_grad_norm_, limit=1.0):
    model = mlp()
    parameters = model.parameters() if when == "used up" else list(model.parameters())
    optimizer = Adam(parameters)
    for step in range(9):
        optimizer.zero_grad()
        if when == "early":
            clip(parameters, limit)  # early
        loss_of(model, step).backward()
        if when in ("right", "both", "used up"):
            clip(parameters, limit)  # in time
        optimizer.step()
        if when in ("late", "both"):
            clip(parameters, limit)  # late


@pytest.mark.parametrize("when", ["early", "late"])
def test_a_clip_that_no_step_uses(when):
    assert_found(judged(clipping, when), "changes no update", f"# {when}")


def test_a_clip_by_value_counts_too():
    health = judged(clipping, "late", lambda *args: nn.utils.clip_grad_value_(*args))
    assert_found(health, "changes no update", "clip_grad_value_")


@pytest.mark.filterwarnings("ignore:.*empty generator")
def test_a_clip_of_a_spent_generator():
    assert_found(judged(clipping, "used up"), "no parameters", "# in time")


@pytest.mark.parametrize("args", [["right"], ["both"], ["late", clip_grad_norm_, float("inf")]])
def test_clips_that_work_or_only_measure(args):
    assert not notes(judged(clipping, *args))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("way", ["unscales", "scales the limit", "forgets"])
def test_a_clip_under_a_loss_scale(way, fused):
    def loop():
        model, scaler = mlp(), torch.amp.GradScaler("cpu")
        optimizer = Adam(model.parameters(), fused=fused)
        for step in range(9):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            if way == "unscales":
                scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), scaler.get_scale() if "limit" in way else 1.0)
            scaler.step(optimizer)
            scaler.update()

    if way == "forgets":
        assert_found(judged(loop), "a loss scale of 65,536", "clip_grad_norm_")
    else:
        assert not notes(judged(loop))


def test_a_clip_and_a_schedule_for_each_micro_batch_are_notes():
    def loop():
        model = mlp()
        optimizer = Adam(model.parameters())
        schedule = lr_scheduler.ExponentialLR(optimizer, 0.999)
        for step in range(20):
            loss_of(model, step).backward()
            clip_grad_norm_(model.parameters(), 1.0)
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()

    with pytest.warns(UserWarning, match="before `optimizer.step"):
        said = notes(judged(loop))
    assert "added up" in said
    assert "2 times" in said


EPOCHS, BATCHES = 30, 6


def scheduled(build, each):
    model, loader = mlp(), list(range(BATCHES))
    optimizer = Adam(model.parameters())
    schedule = build(optimizer)
    for epoch in range(1, EPOCHS + 1):
        for _, seed in enumerate(loader):
            optimizer.zero_grad()
            loss_of(model, seed + epoch * BATCHES).backward()
            optimizer.step()
            if each == "batch":
                schedule.step()  # each batch
        if each == "epoch":
            schedule.step()  # each epoch


def warm_cosine(optimizer, length):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5),
        lr_scheduler.CosineAnnealingLR(optimizer, length - 5),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [5])


OF_LENGTH = {
    "cosine": lr_scheduler.CosineAnnealingLR,
    "linear": lambda o, length: lr_scheduler.LambdaLR(o, lambda step: 1 - step / length),
    "warm cosine": warm_cosine,
}


@pytest.mark.parametrize("build", OF_LENGTH.values(), ids=OF_LENGTH)
def test_a_schedule_must_be_stepped_in_the_unit_of_its_length(build):
    in_epochs, in_steps = (lambda o, n=n: build(o, n) for n in (EPOCHS, EPOCHS * BATCHES))
    assert_found(judged(scheduled, in_epochs, "batch"), "for 30 epochs", "# each batch")
    assert_found(judged(scheduled, in_steps, "epoch", steps=8), "for 180 steps", "# each epoch")
    assert not notes(judged(scheduled, in_epochs, "epoch", steps=8))
    assert not notes(judged(scheduled, in_steps, "batch", steps=8))


def test_a_decay_that_is_spent_early():
    health = judged(scheduled, lambda o: lr_scheduler.StepLR(o, 10), "batch")
    assert_found(health, "leaves no rate", "# each batch")


@pytest.mark.parametrize(
    ("build", "each"),
    [
        (lambda o: lr_scheduler.CosineAnnealingLR(o, BATCHES), "batch"),
        (lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 10), "epoch"),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.01, EPOCHS * BATCHES), "batch"),
        (lambda o: lr_scheduler.StepLR(o, 10), "epoch"),
    ],
)
def test_usual_schedules(build, each):
    assert not notes(judged(scheduled, build, each, steps=8))


def test_a_schedule_may_wait_for_a_warm_up_by_hand():
    def loop():
        model = mlp()
        optimizer = Adam(model.parameters())
        schedule = lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * BATCHES)
        for epoch in range(EPOCHS):
            for step in range(BATCHES):
                if not epoch:
                    optimizer.param_groups[0]["lr"] = 1e-3 * (step + 1) / BATCHES
                optimizer.zero_grad()
                loss_of(model, epoch * BATCHES + step).backward()
                optimizer.step()
                if epoch:
                    schedule.step()

    assert not notes(judged(loop))


def test_a_loop_over_seeds_is_no_loop_over_epochs():
    def loop():
        for seed in range(5):
            model = mlp(seed=seed)
            optimizer = Adam(model.parameters())
            schedule = lr_scheduler.PolynomialLR(optimizer, 20)
            for step in range(20):
                optimizer.zero_grad()
                loss_of(model, step).backward()
                optimizer.step()
                schedule.step()

    assert not notes(judged(loop))


def test_a_run_that_stops_inside_the_first_epoch_says_so():
    health = judged(scheduled, lambda o: lr_scheduler.StepLR(o, 10), "epoch")
    assert not notes(health)
    assert "the end of an epoch" in health.skipped[KIND]


def test_a_schedule_that_is_never_stepped():
    def loop():
        model = mlp()
        optimizer = Adam(model.parameters())
        schedule = lr_scheduler.StepLR(optimizer, 10)
        train(model, 9, optimizer)
        return schedule.state_dict()

    assert_found(judged(loop), "never stepped", "StepLR")


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_schedule_on_an_optimizer_that_was_replaced():
    def loop():
        model = mlp()
        schedule = lr_scheduler.ExponentialLR(SGD(model.parameters(), 0.1), 0.9)
        optimizer = Adam(model.parameters())
        for _ in range(9):
            train(model, 1, optimizer)
            schedule.step()

    assert_found(judged(loop), "does not step", "schedule.step()")


def test_two_schedules_on_one_of_two_optimizers():
    def loop():
        model = mlp()
        optimizers = Adam(model[0].parameters()), Adam(model[2].parameters())
        schedules = [lr_scheduler.ExponentialLR(optimizers[0], 0.9) for _ in optimizers]
        for step in range(9):
            model.zero_grad()
            loss_of(model, step).backward()
            for one in (*optimizers, *schedules):
                one.step()

    assert_found(judged(loop), "the same optimizer", "one.step()")


def resumed(loads):
    saved = None
    for part in range(3):
        model = mlp()
        optimizer = Adam(model.parameters())
        schedule = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 8))
        parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
        for name in ("model", *loads) if saved else ():
            parts[name].load_state_dict(saved[name])
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, 3 * part + step).backward()
            optimizer.step()
            schedule.step()
        saved = copy.deepcopy({name: one.state_dict() for name, one in parts.items()})


def test_what_a_resumed_run_leaves_behind():
    assert_found(judged(resumed, ["schedule"], steps=5), "moments", "Adam(")
    assert_found(judged(resumed, ["optimizer"], steps=5), "from step 2 to 0", "LambdaLR(")
    assert not notes(judged(resumed, ["optimizer", "schedule"], steps=5))


def rebuilt(build, steps=2, reloads=False):
    model = mlp()
    start = copy.deepcopy(model.state_dict())
    for turn in range(9):
        if reloads:
            model.load_state_dict(start)
        optimizer = build(model.parameters(), turn)
        for step in range(steps):
            optimizer.zero_grad()
            loss_of(model, steps * turn + step).backward()
            optimizer.step()


def test_an_optimizer_that_is_built_again_and_again():
    assert_found(judged(rebuilt, lambda p, _: Adam(p)), "moments", "Adam(p)")
    assert_found(judged(rebuilt, lambda p, n: Adam(p, 0.01 / (n + 1)), 1), "moments", "Adam(p")
    assert "new phase" in notes(judged(rebuilt, lambda p, n: Adam(p, 0.01 / (n + 1))))
    assert not notes(judged(rebuilt, lambda p, _: SGD(p, 0.1)))
    assert not notes(judged(rebuilt, lambda p, _: Adam(p), 2, True))


def averaged(update, make=copy.deepcopy):
    model = mlp()
    average, optimizer = make(model), Adam(model.parameters())
    for step in range(9):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        with torch.no_grad():
            for slow, live in zip(average.parameters(), model.parameters(), strict=True):
                update(slow, live, step)


@pytest.mark.parametrize(
    ("update", "make", "words"),
    [
        (lambda a, w, _: a.sub_(w - a, alpha=0.001), copy.deepcopy, "moves away"),
        (lambda a, w, _: a.data.lerp_(w.data, 0.999), copy.deepcopy, "takes 0.999"),
        (
            lambda a, w, _: a.lerp_(w.to(a), 0.001),
            lambda m: copy.deepcopy(m).bfloat16(),
            "not move",
        ),
        (lambda a, w, _: a.mul_(0.99).add_(w, alpha=0.01), copy.copy, "with themselves"),
        (lambda a, w, _: a.data.copy_(0.9 * a.data + 0.1 * w.data), copy.copy, "with themselves"),
    ],
)
def test_a_broken_average(update, make, words):
    health = judged(averaged, update, make)
    assert [(one.kind, words in one.message) for one in health.findings] == [(KIND, True)]
    assert health.findings[0].source


@pytest.mark.parametrize(
    "update",
    [
        lambda a, w, _: a.lerp_(w, 1e-4),
        lambda a, w, _: a.copy_(w),
        lambda a, w, step: a.lerp_(w, 1 - (step + 1) / 2000),
        lambda a, w, _: (w.add_(w, alpha=-1e-4), w.clamp_(-1, 1), a.lerp_(w, 0.1)),
    ],
)
def test_averages_that_work(update):
    assert not notes(judged(averaged, update))


def test_a_copy_that_stays_as_it_is_may_be_a_reference():
    assert "has not moved" in notes(judged(averaged, lambda *_: None))


@pytest.mark.parametrize("decay", [0.99, 0.01])
def test_an_average_in_a_dict_under_record(decay):
    model = mlp()
    optimizer = Adam(model.parameters())
    shadow = {name: one.detach().clone() for name, one in model.named_parameters()}
    stock = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn())
    with record(model, steps=4) as run:
        for step in range(6):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
            stock.update_parameters(model)
            for name, one in model.named_parameters():
                shadow[name] = decay * shadow[name] + (1 - decay) * one.detach()
    assert [one.hint for one in run.health.findings] == ["decay and 1 - decay are swapped."] * (
        decay < 0.5
    )
