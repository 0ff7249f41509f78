"""Each fault gives exactly one finding, at its layer and line, and its mended twin gives none."""

import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from pytest_modelhealth import examine
from pytest_modelhealth.checks import CHECK_KINDS
from tests.support.parts import (
    BATCH,
    CLASSES,
    WIDTH,
    Apply,
    chain,
    classifier,
    dense,
    language_model,
    padded,
    regressor,
    residual,
)

FAULTS = []


def fault(kind, layer, line=None):
    def register(build):
        FAULTS.append(pytest.param(build, kind, layer, line, id=build.__name__))
        return build

    return register


@fault("nonfinite", "odd", "torch.log(")
def log_of_relu(bug):
    return classifier(odd=Apply(lambda x: torch.log(x.relu() + (0 if bug else 1))))


@fault("nonfinite", "odd", "torch.where(")
def root_in_the_branch_not_taken(bug):
    return classifier(odd=Apply(lambda x: torch.where(x > 0, (x if bug else x.abs()).sqrt(), x)))


@fault("nonfinite", "odd", ".exp()")
def softmax_by_hand_overflows(bug):
    def weigh(x):
        weights = (x * (300 if bug else 1)).exp()
        return x + weights / weights.sum(-1, keepdim=True)

    return classifier(odd=Apply(weigh))


@fault("nonfinite", "loss", "p.log()")
def entropy_of_a_zero(bug):
    def loss(logits, targets):
        p = logits.softmax(-1) * (torch.arange(CLASSES) >= bug)
        return F.cross_entropy(logits, targets) + (p * p.log()).mean()

    return classifier() | {"loss": loss}


@fault("nonfinite", "")
def missing_value_in_the_batch(bug):
    options = classifier()
    options["inputs"][3, 2] = torch.nan if bug else 0
    return options


@fault("nonfinite", "odd.gain")
def weight_left_uninitialised(bug):
    gain = nn.Parameter(torch.full((WIDTH,), torch.nan if bug else 1.0))
    return classifier(odd=Apply(lambda x, m: x * m.gain, gain=gain))


@fault("nonfinite", "odd", "torch.acos")
def nan_inside_a_checkpoint(bug):
    def angle(x):
        return torch.acos(x.clamp(-1, 1) * (2 if bug else 0.5))

    return classifier(odd=Apply(lambda x: checkpoint(angle, x, use_reentrant=False)))


@fault("nonfinite", "odd", "x.sqrt()")
def nan_that_the_loss_masks(bug):
    options = regressor(odd=Apply(lambda x: x.sqrt() if bug else x))
    return options | {"loss": lambda y, t: (y - t).abs().nan_to_num().mean()}


@fault("no-gradient", "odd", "x.detach()")
def detached(bug):
    return classifier(odd=Apply(lambda x: x.detach().requires_grad_() if bug else x))


@fault("no-gradient", "odd", ".numpy()")
def through_numpy(bug):
    return classifier(odd=Apply(lambda x: torch.from_numpy(x.detach().numpy() * 2) if bug else x))


@fault("no-gradient", "odd", "m.inner(x)")
def under_no_grad(bug):
    def forward(x, m):
        with torch.set_grad_enabled(not bug):
            extra = m.inner(x)
        return x + extra

    return classifier(odd=Apply(forward, inner=chain(a=dense(), b=nn.GELU(), c=dense())))


@fault("no-gradient", "odd", "x.round()")
def rounded(bug):
    return classifier(odd=Apply(lambda x: x.round() if bug else x + (x.round() - x).detach()))


@fault("no-gradient", "odd.layers.2")
def last_layer_left_out_of_the_loop(bug):
    def forward(x, m):
        for layer in m.layers[: 2 if bug else 3]:
            x = x + layer(x).tanh()
        return x

    return classifier(odd=Apply(forward, layers=nn.ModuleList(dense() for _ in range(3))))


@fault("no-gradient", "odd.norm")
def result_dropped(bug):
    def forward(x, m):
        normed = m.norm(x)
        return x if bug else normed

    return classifier(odd=Apply(forward, norm=nn.LayerNorm(WIDTH)))


@fault("no-gradient", "odd.extra")
def used_only_in_eval_mode(bug):
    return classifier(
        odd=Apply(lambda x, m: x if m.training and bug else m.extra(x), extra=dense())
    )


@fault("no-gradient", "loss", "argmax")
def loss_on_the_argmax(bug):
    def loss(logits, targets):
        guess = logits.argmax(-1).float() if bug else logits.softmax(-1) @ torch.arange(4.0)
        return F.l1_loss(guess, targets.float())

    return classifier() | {"loss": loss}


@fault("no-gradient", "a")
def all_zeros(bug):
    zero = {"weight": 0, "bias": 0}
    return classifier(
        a=dense(**zero) if bug else dense(), b=nn.Tanh(), head=dense(outputs=CLASSES, **zero)
    )


@fault("unregistered", "odd.table", 'm.table["a"]')
def plain_dict(bug):
    table = (dict if bug else nn.ModuleDict)({"a": dense()})
    return classifier(odd=Apply(lambda x, m: m.table["a"](x), table=table))


@fault("unregistered", "odd.gain", "x * m.gain")
def bare_tensor(bug):
    gain = torch.ones(WIDTH, requires_grad=True)
    return classifier(odd=Apply(lambda x, m: x * m.gain, gain=gain if bug else nn.Parameter(gain)))


@fault("unregistered", "odd.gain", "x * m.gain")
def parameter_scaled_after_wrapping(bug):
    gain = nn.Parameter(torch.ones(WIDTH)) * 0.5 if bug else nn.Parameter(torch.ones(WIDTH) * 0.5)
    return classifier(odd=Apply(lambda x, m: x * m.gain, gain=gain))


@fault("unregistered", "odd")
def layer_replaced_on_every_call(bug):
    def forward(x, m):
        if bug or m.inner is None:
            m.inner = dense()
        return m.inner(x)

    return classifier(odd=Apply(forward, inner=None))


@fault("not-updated", "stem")
def left_out_of_the_optimizer(bug):
    return classifier() | {
        "optimizer": lambda m: torch.optim.SGD((m.head if bug else m).parameters(), 0.1)
    }


@fault("not-updated", "optimizer")
def rate_of_zero(bug):
    return classifier() | {
        "optimizer": lambda m: torch.optim.Adam(m.parameters(), 1e-3 * (not bug))
    }


@fault("not-updated", "optimizer")
def rate_below_the_spacing(bug):
    rate = 1e-14 if bug else 1e-2
    return classifier() | {"optimizer": lambda m: torch.optim.SGD(m.parameters(), rate)}


@fault("vanishing-gradient", "odd.gate", "torch.sigmoid")
def gate_shut(bug):
    gated = Apply(lambda x, m: x * torch.sigmoid(m.gate(x) - 14 * bug), gate=dense())
    return classifier(odd=gated, after=dense())


@fault("vanishing-gradient", "odd")
def tiny_factor(bug):
    return classifier(odd=Apply(lambda x: x * (1e-7 if bug else 0.5)), after=dense())


@fault("vanishing-gradient", "body")
def deep_and_plain(bug):
    blocks = [chain(a=dense(), b=nn.ReLU()) for _ in range(20)]
    return classifier(body=nn.Sequential(*(blocks if bug else map(residual, blocks[:6]))))


@fault("vanishing-gradient", "side.branch")
def deep_sigmoids_in_a_branch(bug):
    blocks = (chain(a=dense(), b=nn.Sigmoid()) for _ in range(10 if bug else 2))
    return classifier(side=residual(nn.Sequential(*blocks)))


@fault("vanishing-gradient", "body")
def small_weights_and_no_bias(bug):
    blocks = (chain(a=dense(std=0.01 if bug else 0.2, bias=0), b=nn.Tanh()) for _ in range(7))
    return classifier(body=nn.Sequential(*blocks))


@fault("exploding", "odd")
def huge_factor(bug):
    return classifier(odd=Apply(lambda x: x * (1e4 if bug else 2)), norm=nn.LayerNorm(WIDTH))


@fault("exploding", "body")
def unscaled_weights(bug):
    blocks = (chain(a=dense(std=1.0 if bug else 0.2), b=nn.ReLU()) for _ in range(6))
    return classifier(body=nn.Sequential(*blocks))


@fault("exploding", "body")
def batch_norms_with_no_residual(bug):
    blocks = [chain(a=dense(), b=nn.BatchNorm1d(WIDTH), c=nn.ReLU()) for _ in range(80)]
    return classifier(body=nn.Sequential(*(blocks if bug else blocks[:8])))


@fault("dead-units", "odd.inner", "F.relu")
def dead_plain_call(bug):
    return classifier(odd=Apply(lambda x, m: F.relu(m.inner(x)), inner=dense(bias=-9 * bug)))


@fault("dead-units", "side.branch.act")
def dead_gelu_in_a_branch(bug):
    return classifier(side=residual(chain(up=dense(bias=-10 * bug), act=nn.GELU(), down=dense())))


@fault("dead-units", "act")
def dead_behind_batch_norm(bug):
    norm = nn.BatchNorm1d(WIDTH)
    nn.init.constant_(norm.bias, -6 * bug)
    return classifier(norm=norm, act=nn.ReLU(inplace=True), a=dense(bias=0), b=nn.ReLU(), c=dense())


@fault("saturated-units", "act")
def wide_weights_into_a_sigmoid(bug):
    return classifier(wide=dense(std=10 if bug else 0.2), act=nn.Sigmoid())


@fault("saturated-units", "odd", "scaled_dot_product")
def fused_attention_too_sharp(bug):
    def attend(x, m):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=50 if bug else None)
        return x + mixed.transpose(1, 2).flatten(2)

    return language_model(odd=Apply(attend, qkv=dense(outputs=3 * WIDTH)))


@fault("saturated-units", "odd.rnn")
def raw_values_into_an_lstm(bug):
    rnn = nn.LSTM(WIDTH, WIDTH, batch_first=True)
    return language_model(odd=Apply(lambda x, m: m.rnn(x * (100 if bug else 1))[0], rnn=rnn))


@fault("symmetric-init", "a")
def constant_weights_with_dropout(bug):
    start = {"weight": 0.03, "bias": 0} if bug else {}
    return classifier(a=dense(**start), b=nn.Tanh(), c=nn.Dropout(0.2), d=dense(**start))


@fault("symmetric-init", "a")
def zeros_behind_a_sigmoid(bug):
    zero = {"weight": 0, "bias": 0}
    head = dense(outputs=CLASSES, **zero)
    return classifier(a=dense(**zero) if bug else dense(), b=nn.Sigmoid(), head=head)


@fault("collapsed-output", "odd", "x.mean")
def mean_of_a_normalised_axis(bug):
    mean = Apply(lambda x: 1 + x.mean(-1, keepdim=True).expand_as(x) if bug else x)
    return classifier(norm=nn.LayerNorm(WIDTH, elementwise_affine=False), odd=mean)


@fault("collapsed-output", "odd", "clamp")
def clamped_out_of_range(bug):
    return classifier(odd=Apply(lambda x: x.clamp(min=8 if bug else -8) / 8))


@fault("batch-mixing", "odd", "x.mean(0)")
def centred_over_the_batch(bug):
    return classifier(odd=Apply(lambda x: x - x.mean(0).detach() if bug else x))


@fault("batch-mixing", "odd", "x[:1]")
def first_sample_for_all(bug):
    return classifier(odd=Apply(lambda x: x + x[:1] if bug else x))


@fault("batch-mixing", "odd")
def batch_statistics_in_eval_mode(bug):
    return classifier(odd=nn.BatchNorm1d(WIDTH, track_running_stats=not bug))


@fault("batch-mixing", "odd.rnn")
def recurrence_over_the_batch(bug):
    rnn = nn.GRU(WIDTH, WIDTH, batch_first=not bug)
    return language_model(odd=Apply(lambda x, m: m.rnn(x)[0], rnn=rnn))


@fault("batch-mixing", "encoder")
def sorted_and_not_restored(bug):
    def encode(x, mask, m):
        lengths, order = mask.sum(1).sort(descending=True)
        final = m.rnn(pack_padded_sequence(x[order], lengths, batch_first=True))[1][0]
        return final if bug else final[order.argsort()]

    return padded(encode, rnn=nn.GRU(WIDTH, WIDTH))


@fault("causal-leak", "odd", "x.roll")
def shifted_the_wrong_way(bug):
    return language_model(odd=Apply(lambda x: x + x.roll(-1, 1) if bug else x + x.cumsum(1) / 9))


@fault("causal-leak", "odd", "scaled_dot_product")
def mask_off_by_one(bug):
    def attend(x):
        visible = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(int(bug))
        return x + F.scaled_dot_product_attention(x / 4, x / 4, x, visible)

    return language_model(odd=Apply(attend))


@fault("causal-leak", "odd.norm")
def normalised_over_time(bug):
    norm = nn.GroupNorm(4, WIDTH) if bug else nn.Identity()
    return language_model(odd=Apply(lambda x, m: m.norm(x.mT).mT, norm=norm))


@fault("padding-leak", "encoder", "amax")
def maximum_over_the_padding(bug):
    def encode(x, mask):
        return (x if bug else x.masked_fill(mask[..., None] == 0, -torch.inf)).amax(1)

    return padded(encode)


@fault("padding-leak", "encoder", "states[:, -1]")
def last_position_is_padding(bug):
    def encode(x, mask, m):
        states = m.rnn(x)[0]
        return states[:, -1] if bug else states[torch.arange(len(x)), mask.sum(1) - 1]

    return padded(encode, rnn=nn.LSTM(WIDTH, WIDTH, batch_first=True))


@fault("eval-nondeterminism", "odd", "torch.rand")
def path_dropped_in_eval_mode(bug):
    def forward(x, m):
        kept = torch.rand(len(x), 1) > 0.02 if m.training or bug else 1
        return x + kept * m.branch(x) / (0.98 if m.training else 1)

    return classifier(odd=Apply(forward, branch=dense()))


@fault("eval-nondeterminism", "odd")
def layer_dropped_by_python(bug):
    def forward(x, m):
        return x if (m.training or bug) and random.random() < 0.3 else x + m.branch(x)

    return classifier(odd=Apply(forward, branch=dense()))


@fault("eval-nondeterminism", "odd")
def mask_from_numpy(bug):
    return classifier(odd=Apply(lambda x: x * torch.tensor(np.random.rand(*x.shape) > 0.2 * bug)))


@fault("eval-nondeterminism", "odd")
def dropout_in_a_plain_list(bug):
    drops = (list if bug else nn.ModuleList)([nn.Dropout(0.1)])
    return classifier(odd=Apply(lambda x, m: m.drops[0](x), drops=drops))


@fault("eval-nondeterminism", "odd")
def hidden_state_never_reset(bug):
    def forward(x, m):
        states, last = m.rnn(x, m.state if bug else None)
        m.state = last.detach()
        return states

    return language_model(
        odd=Apply(forward, rnn=nn.GRU(WIDTH, WIDTH, batch_first=True), state=None)
    )


@fault("loss-misuse", "loss", "F.nll_loss")
def logits_into_nll(bug):
    return classifier() | {"loss": lambda y, t: F.nll_loss(y if bug else y.log_softmax(1), t)}


@fault("loss-misuse", "loss", "F.nll_loss")
def log_softmax_over_the_batch(bug):
    return classifier() | {"loss": lambda y, t: F.nll_loss(y.log_softmax(1 - bug), t)}


@fault("loss-misuse", "loss", "F.kl_div")
def probabilities_into_kl(bug):
    def loss(y, t):
        return F.kl_div(y.softmax(1) if bug else y.log_softmax(1), t, reduction="batchmean")

    return classifier() | {"loss": loss, "targets": torch.randn(BATCH, CLASSES).softmax(1)}


@fault("loss-misuse", "loss", "y.softmax")
def softmax_before_a_hand_written_loss(bug):
    def loss(y, t):
        return -(y.softmax(1) if bug else y).log_softmax(1).gather(1, t[:, None]).mean()

    return classifier() | {"loss": loss}


@fault("loss-misuse", "loss")
def column_against_row(bug):
    return regressor() | {"targets": torch.randn(BATCH) if bug else torch.randn(BATCH, 1)}


@fault("unstable-step", "optimizer")
def rate_far_too_high(bug):
    options = regressor(a=nn.ReLU(), b=dense(), c=nn.ReLU())
    return options | {"optimizer": lambda m: torch.optim.SGD(m.parameters(), 5 if bug else 0.01)}


@fault("unstable-step", "optimizer")
def diverges_into_nan(bug):
    options = regressor(b=dense(), c=dense(), d=dense())
    return options | {"optimizer": lambda m: torch.optim.SGD(m.parameters(), 1e5 if bug else 0.01)}


@fault("initial-loss", "head")
def wide_regression_head(bug):
    options = regressor(norm=nn.LayerNorm(WIDTH))
    nn.init.normal_(options["model"].head.weight, std=2 if bug else 0.1)
    return options


@fault("initial-loss", "sharpen")
def temperature_inverted(bug):
    options = classifier(norm=nn.LayerNorm(WIDTH))
    options["model"].add_module("sharpen", Apply(lambda x: x * (30 if bug else 1)))
    return options


@fault("no-gradient", "odd", "nn.Parameter(")
def wrapped_in_a_new_parameter(bug):
    return classifier(odd=Apply(lambda x: 2 * (nn.Parameter(x) if bug else x)))


@fault("no-gradient", "odd", "m.gain.clamp")
def gain_clamped_from_the_start(bug):
    gain, matrix = nn.Parameter(torch.full((WIDTH,), 1.0 + 2 * bug)), nn.Parameter(torch.eye(WIDTH))
    return classifier(odd=Apply(lambda x, m: x @ m.w * m.gain.clamp(max=2), gain=gain, w=matrix))


@fault("no-gradient", "odd.experts.2")
def expert_left_out_of_the_loop(bug):
    def route(x, m):
        weights, picks = m.router(x).softmax(-1).topk(2)
        shares = [((picks == index) * weights).sum(1, keepdim=True) for index in range(3 - bug)]
        return x + sum(share * m.experts[index](x) for index, share in enumerate(shares))

    experts = nn.ModuleList(dense() for _ in range(3))
    return classifier(odd=Apply(route, router=dense(outputs=3), experts=experts))


@fault("unregistered", "odd.helper")
def tensor_in_a_plain_object(bug):
    helper = SimpleNamespace(gain=torch.ones(WIDTH, requires_grad=bug))
    return classifier(odd=Apply(lambda x, m: x * m.helper.gain, helper=helper))


@fault("not-updated", "odd.inner.weight")
def initialised_in_every_pass(bug):
    def forward(x, m):
        if bug:
            m.inner.weight.data.copy_(torch.eye(WIDTH))
        return m.inner(x)

    return classifier(odd=Apply(forward, inner=dense()))


@fault("saturated-units", "side.branch.act")
def relu6_at_its_top(bug):
    return classifier(side=residual(chain(up=dense(bias=9 * bug), act=nn.ReLU6(), down=dense())))


@fault("symmetric-init", "odd.paths")
def parallel_copies(bug):
    paths = nn.ModuleList([dense(), dense()])
    if bug:
        paths[1].load_state_dict(paths[0].state_dict())
    return classifier(odd=Apply(lambda x, m: sum(p(x).tanh() for p in m.paths), paths=paths))


@fault("symmetric-init", "odd.rnn")
def constant_lstm(bug):
    options = language_model(
        odd=Apply(
            lambda x, m: m.rnn(x.transpose(0, 1))[0].transpose(0, 1), rnn=nn.LSTM(WIDTH, WIDTH)
        )
    )
    for parameter in options["model"][1:].parameters() if bug else ():
        nn.init.constant_(parameter, 0.05)
    return options


@fault("collapsed-output", "odd", "mean(-1)")
def pooled_straight_after_its_norm(bug):
    def pool(x):
        normed = F.layer_norm(x.view(-1, 4, 8), (8,))
        return (normed if bug else normed.relu()).mean(-1)

    return classifier(odd=Apply(pool), head=dense(4, CLASSES))


@fault("batch-mixing", "odd", "table[")
def positions_indexed_by_the_batch(bug):
    table = torch.randn(20, WIDTH)
    return language_model(odd=Apply(lambda x: x + (table[: len(x), None] if bug else table[:9])))


@fault("eval-nondeterminism", "odd", "rand_like")
def mask_shaped_like_the_input(bug):
    return classifier(odd=Apply(lambda x: x * (torch.rand_like(x) > 0.1) if bug else x))


@fault("loss-misuse", "loss", "F.cross_entropy")
def classes_reshaped_not_transposed(bug):
    def loss(y, t):
        return F.cross_entropy(y.reshape(y.mT.shape) if bug else y.mT, t)

    return language_model() | {"loss": loss}


@fault("loss-misuse", "loss")
def relu_after_the_head(bug):
    options = classifier()
    options["model"].append(nn.ReLU() if bug else nn.Identity())
    return options


@fault("loss-misuse", "loss")
def signs_as_binary_targets(bug):
    targets = torch.randint(2, (BATCH, 1)) * (1.0 + bug) - float(bug)
    return regressor() | {"targets": targets, "loss": F.binary_cross_entropy_with_logits}


@fault("loss-misuse", "loss", "- y")
def broadcast_in_the_models_own_loss(bug):
    model = Apply(lambda x, y, m: (m.net(x).squeeze(1 - bug) - y).square().mean(), net=dense(12, 1))
    return {"model": model, "inputs": (torch.randn(BATCH, 12), torch.randn(BATCH))}


@fault("no-gradient", "odd", ".sample()")
def sample_in_place_of_rsample(bug):
    def forward(x):
        latent = torch.distributions.Normal(x, 0.1)
        return latent.sample() if bug else latent.rsample()

    return classifier(odd=Apply(forward))


@fault("no-gradient", "a")
def zeros_before_a_relu(bug):
    first = dense(weight=0, bias=0) if bug else dense()
    return classifier(a=first, b=nn.ReLU(), c=dense())


@fault("no-gradient", "odd.inner")
def result_dropped_for_a_constant(bug):
    options = classifier(
        odd=Apply(lambda x, m: [m.inner(x), torch.ones_like(x)][bug], inner=dense())
    )
    options["model"].stem.requires_grad_(False)
    return options


@fault("collapsed-output", "odd", "x.mean")
def mean_of_a_norm_with_gains(bug):
    mean = Apply(lambda x: x.mean(-1, keepdim=True) if bug else x[:, :1])
    return classifier(norm=nn.LayerNorm(WIDTH), odd=mean, head=dense(1, CLASSES))


@fault("no-gradient", "loss", ".item()")
def auxiliary_loss_taken_as_a_number(bug):
    def loss(outputs, targets):
        extra = F.cross_entropy(outputs[1], targets)
        return F.cross_entropy(outputs[0], targets) + 0.4 * (extra.item() if bug else extra)

    heads = {"main": dense(12, CLASSES), "aux": dense(12, CLASSES)}
    model = Apply(lambda x, m: (m.main(x), m.aux(x)), **heads)
    return classifier() | {"model": model, "loss": loss}


@fault("vanishing-gradient", "router")
def gate_divided_by_itself(bug):
    def route(x, m):
        gate = m.router(x).softmax(1).amax(1, keepdim=True)
        return m.head(m.expert(x) * (gate / gate.sum(1, keepdim=True) if bug else gate))

    model = Apply(route, router=dense(12, 4), expert=dense(12), head=dense(outputs=CLASSES))
    return classifier() | {"model": model}


@fault("symmetric-init", "pool.queries")
def learned_queries_that_start_equal(bug):
    queries = nn.Embedding(6, WIDTH)
    if bug:
        nn.init.zeros_(queries.weight)
    pool = Apply(lambda x, m: (x[:, None] + m.queries.weight).tanh().mean(1), queries=queries)
    return classifier(pool=pool)


def run(build, bug):
    torch.manual_seed(0)
    return examine(**build(bug))


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(("build", "kind", "layer", "line"), FAULTS)
def test_the_fault_is_one_finding_at_its_place(build, kind, layer, line):
    findings = run(build, True).findings
    assert [finding.kind for finding in findings] == [kind], findings
    assert f"{findings[0].layer}.".startswith(f"{layer}."), findings
    assert findings[0].hint
    if line:
        assert line in findings[0].source


@pytest.mark.parametrize(("build", "kind", "layer", "line"), FAULTS)
def test_the_mended_twin_is_quiet(build, kind, layer, line):
    assert run(build, False).findings == ()


def in_eval_mode(function):
    return Apply(lambda x, m: x if m.training else function(x), unused=None)


@fault("nonfinite", "late", "log()")
def nan_in_eval_mode_only(bug):
    return classifier(late=in_eval_mode(lambda x: (x if bug else x.abs()).log()))


@fault("nonfinite", "norm")
def running_variance_below_zero(bug):
    norm = nn.BatchNorm1d(WIDTH)
    norm.running_var.fill_(-9 if bug else 1)
    return classifier(norm=norm)


@fault("eval-error", "late", "torch.eye")
def wrong_shape_in_eval_mode_only(bug):
    return classifier(late=in_eval_mode(lambda x: x @ torch.eye(WIDTH + bug)))


@fault("eval-nondeterminism", "noise", "randn_like")
def noise_added_in_eval_mode(bug):
    def noisy(x, m):
        return x + 0.1 * torch.randn_like(x) if bug or m.training else x

    return classifier(noise=Apply(noisy, unused=None))


@fault("eval-nondeterminism", "noise", "randn")
def gaussian_dropout_in_eval_mode(bug):
    def noisy(x, m):
        return x * (1 + torch.randn(x.shape) / 5) if bug or m.training else x

    return classifier(noise=Apply(noisy, unused=None))


@fault("eval-nondeterminism", "drop", "torch.rand")
def rare_drop_in_eval_mode(bug):
    rate = 1e-4 if bug else 0.0
    return classifier(drop=Apply(lambda x: x * (torch.rand(len(x), 1) >= rate)))


@fault("causal-leak", "norm")
def batch_norm_over_time(bug):
    norm = nn.BatchNorm1d(WIDTH) if bug else nn.Identity()
    return language_model(norm=Apply(lambda x, m: m.inner(x.mT).mT, inner=norm))


@fault("batch-mixing", "both", "mean(0)")
def second_output_mixes_the_batch(bug):
    options = classifier()
    options["model"].add_module("both", Apply(lambda y: (y, y - bug * y.mean(0))))
    return options | {"loss": lambda y, t: F.cross_entropy(y[0], t) + y[1].square().mean()}


@fault("saturated-units", "rnn")
def second_layer_of_a_fused_rnn(bug):
    rnn = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)
    nn.init.normal_(rnn.weight_ih_l1, std=60 if bug else 0.1)
    return language_model(rnn=Apply(lambda x, m: x + m.inner(x)[0], inner=rnn))


@fault("vanishing-gradient", "scales")
def layer_scales_with_no_way_round(bug):
    def scale():
        gain = nn.Parameter(torch.full((WIDTH,), 1e-6))
        return Apply(lambda x, m: m.gain * m.inner(x) + (not bug) * x, inner=dense(), gain=gain)

    return classifier(scales=nn.Sequential(scale(), scale(), scale()))


@fault("dead-units", "act")
def units_killed_by_the_first_update(bug):
    options = classifier(a=dense(), act=nn.ReLU())

    def pushes_the_bias_down(model):
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.register_step_post_hook(lambda *_: model.a.bias.data.sub_(5 * bug))
        return optimizer

    return options | {"optimizer": pushes_the_bias_down}


@fault("not-updated", "optimizer")
def schedule_that_never_leaves_zero(bug):
    def factor(step):
        return step // 50 * (not bug)

    return classifier() | {"scheduler": lambda o: torch.optim.lr_scheduler.LambdaLR(o, factor)}


@fault("not-updated", "norm")
def bfloat16_gain_under_the_users_optimizer(bug):
    options = classifier(norm=nn.LayerNorm(WIDTH))
    dtype = torch.bfloat16 if bug else torch.float32
    options |= {"model": options["model"].to(dtype), "inputs": options["inputs"].to(dtype)}
    return options | {"optimizer": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3)}


@fault("loss-misuse", "loss", "cross_entropy")
def softmax_in_the_last_of_many_terms(bug):
    def loss(output, targets):
        scores = [output] * 99 + [output.softmax(-1) if bug else output]
        return sum(F.cross_entropy(one, targets) for one in scores) / 100

    return classifier() | {"loss": loss}


@fault("loss-misuse", "loss", "logsumexp")
def softmax_before_a_logsumexp(bug):
    def loss(output, targets):
        scores = output.softmax(-1) if bug else output
        return (scores.logsumexp(-1) - scores[torch.arange(BATCH), targets]).mean()

    return classifier() | {"loss": loss}


def test_every_kind_has_a_test():
    others = Path(__file__).parents[1].rglob("test_*.py")
    text = "".join(path.read_text(encoding="utf-8") for path in others)
    assert [kind for kind in CHECK_KINDS if f'"{kind}"' not in text] == []
