"""What every model owes with no declaration: each fault, its twin, and what only looks like it."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_modelhealth import examine, record
from tests.support.parts import (
    BATCH,
    LENGTH,
    WIDTH,
    Apply,
    classifier,
    dense,
    language_model,
    padded,
)

FAULTS, HEALTHY = [], []


def fault(kind, layer, line=None):
    def register(build):
        FAULTS.append(pytest.param(build, kind, layer, line, id=build.__name__))
        return build

    return register


def healthy(build):
    HEALTHY.append(build)
    return build


def built(**factories):
    """A classifier that is given as a factory."""

    def build():
        return classifier(**{name: make() for name, make in factories.items()})["model"]

    return classifier() | {"model": build}


def function(forward, backward):
    """`backward(gradient, *arguments)`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.save_for_backward(*args)
            return forward(*args)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Custom.apply


def through(forward, backward):
    apply = function(forward, backward)
    return classifier(odd=Apply(lambda x: apply(x)))


class RMSNorm(Apply):
    def __init__(self, normalise, gain=1.0):
        weight = nn.Parameter(torch.full((WIDTH,), gain))
        super().__init__(lambda x, m: normalise(x, m.weight), weight=weight)


class Projection(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("matrix", torch.randn(WIDTH, WIDTH) / 6, persistent=persistent)

    def forward(self, x):
        return x @ self.matrix


class Centre(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH), persistent=persistent)

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.1)
        return x - self.centre


@fault("mismatch", "odd", "@ self.matrix")
def random_buffer_is_not_saved(bug):
    return built(odd=lambda: Projection(persistent=not bug))


@fault("mismatch", "odd", "m.order")
def shuffle_kept_in_a_list(bug):
    def shuffle():
        order = (random if bug else random.Random(0)).sample(range(WIDTH), WIDTH)
        return Apply(lambda x, m: x[:, m.order], order=order)

    return built(odd=shuffle)


@fault("mismatch", "odd", "self.centre")
def running_mean_of_an_instance_is_not_saved(bug):
    return classifier(odd=Centre(persistent=not bug))


@fault("mismatch", "odd")
def buffer_that_starts_as_none_cannot_be_loaded(bug):
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", None if bug else torch.zeros(WIDTH))

        def forward(self, x):
            self.seen = x.detach().mean(0)
            return x

    return built(odd=Late)


@healthy
def factory_that_returns_one_instance():
    options = classifier(odd=Projection(persistent=False))
    return options | {"model": lambda: options["model"]}


@healthy
def factory_that_initialises_a_shared_layer():
    shared = dense()

    def again():
        nn.init.normal_(shared.weight, std=0.2)
        return Apply(lambda x, m: m.inner(x), inner=shared)

    return built(odd=again)


class LargeWithUnsavedGains(nn.Module):
    def __init__(self, *, seeded):
        super().__init__()
        if seeded:
            torch.manual_seed(7)
        self.up = nn.Linear(WIDTH, 2**18 // WIDTH + 1)
        self.down = nn.Linear(self.up.out_features, WIDTH)
        self.register_buffer("gains", torch.rand(WIDTH) + 0.5, persistent=False)

    def forward(self, x):
        return self.down(self.up(x).tanh()) * self.gains


@fault("mismatch", "odd")
def unsaved_buffer_drawn_after_large_weights(bug):
    return built(odd=lambda: LargeWithUnsavedGains(seeded=not bug))


@healthy
def large_weight_that_its_layer_divides_by():
    def build():
        layer = LargeWithUnsavedGains(seeded=True)
        layer.inverse_scale = 1 / layer.up.weight.std().item()
        return layer

    return built(odd=build)


def test_reloading_draws_no_large_weight():
    spreads = []

    def build():
        layer = LargeWithUnsavedGains(seeded=True)
        layer.gains.fill_(1)
        spreads.append(layer.up.weight.std().item())
        return layer

    assert not examine(**built(odd=build)).findings
    assert [spread > 0 for spread in spreads] == [True, False]


@fault("mismatch", "odd")
def unsaved_buffer_beside_a_lazy_layer(bug):
    return built(lazy=lambda: nn.LazyLinear(WIDTH), odd=lambda: Projection(persistent=not bug))


@fault("mismatch", "encoder", "kept.sum(1) /")
def mean_over_the_padded_length(bug):
    def pool(x, mask):
        kept = x * mask[..., None]
        return kept.sum(1) / (x.shape[1] if bug else mask.sum(1, keepdim=True))

    return padded(pool)


@fault("mismatch", "encoder", "[:, :-2:2]")
def mask_thinned_from_the_end_of_the_batch(bug):
    def pool(x, mask, m):
        x = m.conv(x.mT).mT
        mask = mask[:, :-2:2] if bug else mask[:, 2::2]
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    options = padded(pool, conv=nn.Conv1d(WIDTH, WIDTH, 3, stride=2))
    del options["padding_mask"]  # with the promise, it is a padding-leak
    return options


@healthy
def model_that_takes_one_length_only():
    def pool(x, mask, m):
        return m.mix((x * mask[..., None]).flatten(1))

    return padded(pool, mix=dense(LENGTH * WIDTH))


@fault("padding-leak", "encoder")
def mask_of_a_second_input_is_dropped(bug):
    def pool(x, mask):
        return x.mean(1) if bug else (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    class Guided(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = Apply(pool), dense(outputs=4)

        def forward(self, image, prompt, mask):
            return self.head(image + self.encoder(prompt, mask))

    options = padded(pool)
    inputs = torch.randn(6, WIDTH), torch.randn(6, LENGTH, WIDTH), options["inputs"][1]
    return {
        "model": Guided(),
        "inputs": inputs,
        "targets": options["targets"],
        "loss": options["loss"],
    }


@fault("mismatch", "odd", "self.act(x)")
def activation_in_place_clips_the_shortcut(bug):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.inner = nn.ReLU(inplace=bug), dense()

        def forward(self, x):
            return self.inner(self.act(x)) + x

    return classifier(odd=Block())


@healthy
def activation_called_for_its_overwriting():
    def rectify(x):
        F.relu(x, inplace=True)
        return x

    return classifier(odd=Apply(rectify))


@fault("mismatch", "odd", "x * kept")
def dropout_by_hand_is_not_rescaled(bug):
    def drop(x, m):
        kept = torch.bernoulli(torch.full_like(x, 0.8))
        return x * kept / (1 if bug else 0.8) if m.training else x

    return classifier(odd=Apply(drop, rate=0.2))


@fault("mismatch", "odd", "branch * ")
def stochastic_depth_is_not_rescaled(bug):
    def block(x, m):
        branch = m.inner(x)
        if m.training:
            return x + branch * (0.8 + torch.rand(len(x), 1)).floor()
        return x + branch * (1 if bug else 0.8)

    return classifier(odd=Apply(block, inner=dense()))


@healthy
def condition_dropped_for_guidance():
    def guide(x, m):
        kept = torch.rand(len(x), 1) > 0.1 if m.training else 1
        return m.image(x) + m.condition(x) * kept

    return classifier(odd=Apply(guide, image=dense(), condition=dense()))


@fault("mismatch", "odd", "apply(x)")
def backward_lacks_a_term(bug):
    def slope(gradient, x):
        return gradient * x.sigmoid() * (1 + (not bug) * x * (1 - x.sigmoid()))

    return through(F.silu, slope)


@fault("mismatch", "odd")
def backward_lacks_a_factor(bug):
    return through(lambda x: x * x, lambda gradient, x: gradient * x * (1 if bug else 2))


@fault("mismatch", "odd")
def backward_leaves_out_a_gain_that_starts_at_one(bug):
    def slopes(gradient, x, gain):
        return gradient * x.cos() * (1 if bug else gain), (gradient * x.sin()).sum(0)

    apply = function(lambda x, gain: x.sin() * gain, slopes)
    return classifier(
        odd=Apply(lambda x, m: apply(x, m.gain), gain=nn.Parameter(torch.ones(WIDTH)))
    )


for _name, _pair in {
    "straight_through": (lambda x: (4 * x).round() / 4, lambda g, x: g),
    "fine_quantiser": (lambda x: (127 * x).round() / 127 * 1.1, lambda g, x: g),
    "sign_times_scale": (lambda x: x.sign() * x.abs().mean(1, True), lambda g, x: g),
    "spike": (lambda x: (x > 0).to(x), lambda g, x: g / (1 + x.abs()) ** 2),
    "reversal": (lambda x: x.clone(), lambda g, x: -0.5 * g),
    "clamp_that_passes_all": (lambda x: x.clamp(-0.5, 0.5), lambda g, x: g),
    "kinks": (lambda x: (2 * x).relu() + x.sin(), lambda g, x: g * (2 * (x > 0) + x.cos())),
    "half_precision_inside": (lambda x: x.bfloat16().sin().to(x), lambda g, x: g * x.cos()),
}.items():
    HEALTHY.append(pytest.param(lambda pair=_pair: through(*pair), id=_name))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("bug", [True, False])
def test_a_checkpoint_that_draws_another_mask(reentrant, bug):
    def block(x, m):
        return checkpoint(m.inner, x, use_reentrant=reentrant, preserve_rng_state=not bug)

    inner = nn.Sequential(dense(), nn.Dropout(0.3), dense())
    findings = examine(**classifier(odd=Apply(block, inner=inner))).findings
    assert [(one.kind, one.layer) for one in findings] == [("mismatch", "odd")] * bug
    assert all("checkpoint(" in one.source for one in findings)


@pytest.mark.parametrize("factor", [2, 3])
def test_a_function_in_the_loss_that_sets_up_its_context_apart(factor):
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda x: x.square().mean())
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return gradient * factor * x / x.numel()

    findings = examine(**classifier() | {"loss": lambda y, _: Square.apply(y - 1)}).findings
    assert [(one.kind, one.layer) for one in findings] == [("mismatch", "loss")] * (factor == 3)


@pytest.mark.parametrize("bug", [True, False])
def test_the_backward_pass_of_a_custom_operator(bug):
    @torch.library.custom_op(f"owed::double_{bug}", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_autograd(lambda ctx, gradient: gradient * (1 if bug else 2))
    findings = examine(**classifier(odd=Apply(lambda x: double(x)))).findings
    assert [(one.kind, one.layer) for one in findings] == [("mismatch", "odd")] * bug


@fault("no-gradient", "odd.qkv")
def keys_used_as_values(bug):
    def attend(x, m):
        q, k, v = m.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, k if bug else v, is_causal=True)
        return x + y.transpose(1, 2).flatten(2)

    return language_model(odd=Apply(attend, qkv=dense(outputs=3 * WIDTH)))


@fault("no-gradient", "odd.wide")
def gate_sliced_from_the_same_half(bug):
    def gate(x, m):
        y = m.wide(x[..., None])[..., 0].tanh()
        return y[:, :WIDTH] * (y[:, :WIDTH] if bug else y[:, WIDTH:]).sigmoid()

    return classifier(odd=Apply(gate, wide=nn.Conv1d(WIDTH, 2 * WIDTH, 1)))


@healthy
def head_wider_than_its_classes():
    return classifier(head=Apply(lambda x, m: m.wide(x)[:, :4], wide=dense()))


@healthy
def last_block_has_no_use_for_its_residual():
    def stack(x, m):
        total = 0
        for layer in m.layers:
            residual, skip = layer(x).chunk(2, -1)
            x, total = x + residual, total + skip
        return total

    return classifier(odd=Apply(stack, layers=nn.ModuleList(dense(outputs=64) for _ in range(2))))


@healthy
def mode_of_a_distribution():
    def mode(x, m):
        mean, log_scale = m.moments(x).chunk(2, -1)
        return torch.distributions.Normal(mean, log_scale.exp()).mode

    return classifier(odd=Apply(mode, moments=dense(outputs=2 * WIDTH)))


@healthy
def coupling_with_a_mask():
    mask = (torch.arange(WIDTH) < WIDTH // 2).float()

    def couple(x, m):
        scale, shift = m.net(x * mask).chunk(2, -1)
        return x + (1 - mask) * (x * scale + shift)

    return classifier(odd=Apply(couple, net=dense(outputs=2 * WIDTH)))


@fault("broken-norm", "norm", "x / (")
def norm_divides_by_the_variance(bug):
    power = 1 if bug else 0.5
    return classifier(
        norm=RMSNorm(lambda x, w: w * x / (x.square().mean(-1, True) + 1e-6) ** power)
    )


@fault("broken-norm", "norm")
def norm_sums_in_place_of_a_mean(bug):
    return classifier(norm=RMSNorm(lambda x, w: w * F.normalize(x) * (1 if bug else WIDTH**0.5)))


@fault("broken-norm", "norm")
def gain_of_one_gets_one_added(bug):
    return classifier(norm=RMSNorm(lambda x, w: (1 + w) * F.rms_norm(x, [WIDTH]), gain=float(bug)))


@fault("broken-norm", "norm")
def width_passed_as_epsilon(bug):
    return classifier(norm=nn.BatchNorm1d(WIDTH, WIDTH if bug else 1e-5))


@fault("broken-norm", "norm", ".sqrt()")
def epsilon_after_the_root(bug):
    def normalise(x, weight):
        square = x.square().mean(-1, keepdim=True)
        return weight * x / (square.sqrt() + 1e-6 if bug else (square + 1e-6).sqrt())

    return classifier(norm=RMSNorm(normalise))


@healthy
def curves_and_unit_lengths():
    def squash(x):
        square = x.square().sum(-1, keepdim=True)
        return x * square / (1 + square) / (square + 1e-8).sqrt()

    return classifier(
        square=Apply(lambda x: x.relu().square()),
        squash=Apply(squash),
        unit=Apply(lambda x: F.normalize(x)),
        small=RMSNorm(lambda x, w: w * F.rms_norm(x, [WIDTH]), gain=0.5),
    )


@pytest.mark.parametrize(("build", "kind", "layer", "line"), FAULTS)
def test_the_fault_is_found(build, kind, layer, line):
    torch.manual_seed(0)
    findings = examine(**build(True)).findings
    assert [(one.kind, one.layer) for one in findings] == [(kind, layer)]
    assert line is None or line in findings[0].source


@pytest.mark.parametrize(("build", "kind", "layer", "line"), FAULTS)
def test_its_twin_is_quiet(build, kind, layer, line):
    torch.manual_seed(0)
    health = examine(**build(False))
    assert not health.findings
    assert kind not in health.skipped


@pytest.mark.parametrize("build", HEALTHY)
def test_what_only_looks_like_one_is_quiet(build):
    torch.manual_seed(0)
    assert not examine(**build()).findings


@pytest.mark.parametrize(
    "build",
    [
        running_mean_of_an_instance_is_not_saved,
        activation_in_place_clips_the_shortcut,
        backward_lacks_a_term,
        gate_sliced_from_the_same_half,
        norm_divides_by_the_variance,
    ],
)
def test_the_users_own_loop_gets_the_same_finding(build):
    torch.manual_seed(0)
    options = build(True)
    model, wanted = options["model"], examine(**options).findings
    optimizer = torch.optim.Adam(model.parameters())
    with record(model) as run:
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(BATCH, 12)), options["targets"]).backward()
            optimizer.step()
    found = run.health.findings
    assert [(one.kind, one.layer) for one in found] == [(one.kind, one.layer) for one in wanted]
