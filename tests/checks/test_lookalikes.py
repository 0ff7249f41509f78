"""What healthy models do that looks like a fault is at most a note."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_modelhealth import examine, synthetic
from tests.support.parts import (
    BATCH,
    CLASSES,
    LENGTH,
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

HEALTHY = []
ZERO = {"weight": 0, "bias": 0}


def healthy(note=None):
    def register(build):
        HEALTHY.append(pytest.param(build, note, id=build.__name__))
        return build

    return register


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10_000)


def scaled(branch, start):
    gain = nn.Parameter(torch.full((WIDTH,), start))
    return Apply(lambda x, m: x + m.gain * m.branch(x), branch=branch, gain=gain)


@healthy()
def prior_bias_over_a_quiet_tower():
    head = dense(outputs=CLASSES, std=1e-5, bias=-4.6)
    return classifier(head=head) | {"optimizer": lambda m: torch.optim.SGD(m.parameters(), 1e-5)}


@healthy()
def quantiser_that_learns_its_range():
    return classifier(quantiser=pytest.importorskip("torch.ao.quantization").FakeQuantize())


@healthy()
def bias_before_batch_norm():
    return classifier(norm=nn.BatchNorm1d(WIDTH))


@healthy("no-gradient")
def bias_under_a_balanced_loss():
    signs = torch.tensor([[1.0], [-1.0]]).repeat(BATCH // 2, 1)
    return regressor() | {"targets": signs, "loss": lambda y, t: (y * t).mean()}


@healthy("no-gradient")
def four_zero_factors_in_series():
    def gated(x, m):
        return x + m.gate(x) * m.branch(x)

    branch = chain(inner=dense(), act=nn.GELU())
    for _ in range(3):
        branch = Apply(gated, gate=dense(**ZERO), branch=branch)
    return classifier(body=branch, head=dense(outputs=CLASSES, **ZERO))


@healthy()
def zero_head_with_absent_classes():
    return classifier(act=nn.ReLU(), head=dense(outputs=200, **ZERO))


@healthy("no-gradient")
def zero_head_in_one_step():
    return classifier(head=dense(outputs=CLASSES, **ZERO)) | {"steps": 1}


@healthy("not-updated")
def rate_warming_up_from_zero():
    options = classifier(norm=nn.LayerNorm(WIDTH), head=dense(outputs=CLASSES, **ZERO))
    return options | {
        "scheduler": warm_up,
        "optimizer": lambda m: torch.optim.SGD(m.parameters(), 1e-3),
    }


@healthy("not-updated")
def one_step_of_a_warm_up():
    return classifier() | {"scheduler": warm_up, "steps": 1}


@healthy()
def layer_scale_on_the_first_branch():
    options = classifier(a=scaled(chain(a=dense(), b=nn.GELU(), c=dense(), d=dense()), 1e-8))
    options["model"].stem.requires_grad_(False)
    return options | {"optimizer": lambda m: torch.optim.SGD(m.parameters(), 1e-4)}


@healthy("no-gradient")
def idle_experts():
    def route(x, m):
        weight, choice = m.router(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for index in choice.unique().tolist():
            rows = choice == index
            mixed[rows] = m.experts[index](x[rows]) * weight[rows, None]
        return x + mixed

    experts = nn.ModuleList(chain(a=dense(), b=nn.ReLU(), c=dense()) for _ in range(48))
    return classifier(moe=Apply(route, router=dense(outputs=48), experts=experts))


@healthy("no-gradient")
def layer_drop():
    def forward(x, m):
        for layer in m.layers:
            x = x if m.training and torch.rand(()) < 0.7 else x + layer(x).tanh()
        return x

    return classifier(body=Apply(forward, layers=nn.ModuleList(dense() for _ in range(8))))


@healthy()
def stochastic_depth_in_training():
    def forward(x, m):
        return x + m.branch(x) * (torch.rand(len(x), 1) > 0.5 if m.training else 0.5)

    return classifier(body=Apply(forward, branch=dense()))


@healthy()
def infinite_masks():
    def attend(x, m):
        visible = torch.ones(LENGTH, LENGTH).tril()
        return x + m.softmax(x @ x.mT / WIDTH + visible.log()) @ x

    return language_model(attention=Apply(attend, softmax=nn.Softmax(-1)))


@healthy()
def masked_logits():
    options = classifier() | {"targets": torch.randint(1, CLASSES, (BATCH,))}
    options["model"].append(Apply(lambda x: x.masked_fill(torch.arange(CLASSES) == 0, -1e9)))
    return options


@healthy()
def nan_that_is_removed():
    return classifier(a=Apply(lambda x: x + x.detach().log().nan_to_num(0, 0, 0)))


@healthy()
def frozen_layers():
    return classifier(frozen=dense().requires_grad_(False))


@healthy()
def straight_through_and_logging():
    def quantise(x):
        x.detach().abs().mean().item()
        return x + (x.sign() - x).detach()

    return classifier(quantise=Apply(quantise))


@healthy("eval-nondeterminism")
def sampling_in_eval_mode():
    return classifier(latent=Apply(lambda x, m: x + torch.randn_like(x) * m.s(x).exp(), s=dense()))


@healthy("eval-nondeterminism")
def bernoulli_latents():
    def sample(x):
        odds = x.sigmoid()
        return odds + (torch.bernoulli(odds) - odds).detach()

    return classifier(latent=Apply(sample))


@healthy("no-gradient")
def output_that_the_loss_ignores():
    options = classifier()
    options["model"].append(Apply(lambda x, m: (x, m.extra(x)), extra=dense(CLASSES)))
    return options | {"loss": lambda y, t: F.cross_entropy(y[0], t)}


@healthy()
def prior_bias_on_a_sigmoid():
    options = classifier(head=dense(outputs=CLASSES, std=0.01, bias=-4.6))
    options["model"].append(nn.Sigmoid())
    targets = (torch.rand(BATCH, CLASSES) < 0.05).float()
    return options | {"targets": targets, "loss": F.binary_cross_entropy}


@healthy()
def log_softmax_before_cross_entropy():
    return classifier() | {"loss": lambda y, t: F.cross_entropy(y.log_softmax(1), t)}


@healthy("initial-loss")
def margin_on_the_right_class():
    def loss(y, t):
        return F.cross_entropy(64 * (F.normalize(y) - 0.5 * F.one_hot(t, 50)), t)

    return classifier(head=dense(outputs=50)) | {"loss": loss}


@healthy()
def focal_loss():
    def loss(y, t):
        log_p = y.log_softmax(1)
        return F.nll_loss((1 - log_p.exp()) ** 2 * log_p, t)

    return classifier() | {"loss": loss}


@healthy()
def all_pairs_on_purpose():
    def loss(y, t):
        return (y[:, None, 0] - t[None, :, 0]).square().amin(1).mean()

    return regressor() | {"loss": loss}


@healthy()
def large_inputs_into_a_norm():
    options = classifier(norm=nn.LayerNorm(WIDTH))
    return options | {"inputs": options["inputs"] * 1e6}


@healthy()
def large_targets():
    return regressor() | {"targets": 1e4 + 1e3 * torch.randn(BATCH, 1)}


@healthy()
def learned_state_made_per_call():
    return classifier(a=Apply(lambda x: x + torch.zeros(WIDTH, requires_grad=True)))


@healthy()
def cache_that_changes_nothing():
    def forward(x, m):
        m.last = x.detach()
        return x

    return classifier(a=Apply(forward, last=None))


@healthy()
def batch_as_long_as_the_sequence():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 48, batch_first=True)
    model = Apply(lambda x, mask, m: m.layer(x, mask), layer=layer)
    mask = torch.ones(6, 6, dtype=torch.bool).triu(1)
    return {"model": model, "inputs": (torch.randn(6, 6, WIDTH), mask), "causal": True}


@healthy()
def masked_mean():
    return padded(lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


@healthy()
def causal_convolution_with_channels_first():
    model = Apply(lambda x, m: m.conv(F.pad(x, (2, 0))), conv=nn.Conv1d(3, 5, 3))
    return {"model": model, "inputs": torch.randn(4, 3, 20), "causal": True}


@healthy("dead-units")
def few_units_off_by_chance():
    squeeze = dense(outputs=2, std=1e-3)
    squeeze.bias.data = torch.tensor([-0.1, -0.02])
    return classifier(side=residual(chain(squeeze=squeeze, act=nn.ReLU(), excite=dense(2))))


@healthy()
def identity_initialisation():
    layer = dense(bias=0)
    nn.init.eye_(layer.weight)
    return classifier(same=layer, act=nn.ReLU())


@healthy("unstable-step")
def loss_that_rises_a_little():
    return classifier() | {
        "optimizer": lambda m: torch.optim.SGD(m.parameters(), 0.2, maximize=True)
    }


@healthy()
def masks_drawn_with_a_rate_of_zero():
    def drop(x):
        x = x * torch.bernoulli(torch.ones_like(x)) * torch.empty(len(x), 1).bernoulli_(1.0)
        x = x * (1.0 + torch.rand(len(x), 1)).floor() * (torch.rand_like(x) >= 0.0)
        return -x if torch.rand([]) < 0.0 else x

    return classifier(drop=Apply(drop))


@healthy("eval-nondeterminism")
def noise_that_is_the_target():
    def denoise(x, m):
        noise = torch.randn_like(x)
        return m.net(x + 0.5 * noise), noise

    model = Apply(denoise, net=chain(up=dense(12), act=nn.GELU(), down=dense(outputs=12)))
    return {"model": model, "inputs": torch.randn(BATCH, 12), "loss": lambda y, _: F.mse_loss(*y)}


@healthy("eval-nondeterminism")
def policy_with_a_fixed_spread():
    return classifier(act=Apply(lambda x: torch.distributions.Normal(x, 0.1).rsample()))


@healthy()
def derivative_taken_inside_forward():
    def forces(x, m):
        x = x.requires_grad_()
        return torch.autograd.grad(m.energy(x).square().sum(), x, create_graph=True)[0]

    model = Apply(forces, energy=chain(up=dense(12), act=nn.Tanh(), down=dense(outputs=1)))
    return {"model": model, "inputs": torch.randn(BATCH, 12)}


@healthy()
def statistic_as_long_as_the_batch():
    options = classifier(head=dense(outputs=BATCH))
    options["model"].add_module("usage", Apply(lambda y: (y, y.softmax(-1).sum(0))))
    return options | {"loss": lambda y, t: F.cross_entropy(y[0], t)}


@healthy()
def eight_layers_of_lstm():
    layers = {
        f"rnn{depth}": Apply(
            lambda x, m: m.inner(x)[0], inner=nn.LSTM(WIDTH, WIDTH, batch_first=True)
        )
        for depth in range(8)
    }
    return language_model(**layers)


@healthy()
def eight_fused_layers_of_lstm():
    inner = nn.LSTM(WIDTH, WIDTH, 8, batch_first=True)
    return language_model(rnn=Apply(lambda x, m: m.inner(x)[0], inner=inner))


@healthy("saturated-units")
def steep_surrogate_gradient():
    def spike(x):
        soft = torch.sigmoid(50 * x)
        return ((x > 0).float() - soft).detach() + soft

    return classifier(spike=Apply(spike))


@healthy("saturated-units")
def surrogate_in_a_layer_of_its_own():
    def spike(x, m):
        soft = m.slope(50 * x)
        return (x > 0).float() + soft - soft.data

    return classifier(spike=Apply(spike, slope=nn.Sigmoid()))


@healthy("saturated-units")
def cold_softmax_under_a_hard_choice():
    def choose(x):
        soft = (500 * x).softmax(-1)
        return (F.one_hot(soft.argmax(-1), WIDTH) - soft).detach() + soft

    return classifier(choose=Apply(choose))


@healthy()
def eight_layers_of_a_hand_written_lstm():
    def unrolled(x, m):
        states = [cell := torch.zeros_like(x[:, 0])]
        for given in x.unbind(1):
            write, keep, new, read = (m.inward(given) + m.onward(states[-1])).chunk(4, -1)
            cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
            states.append(read.sigmoid() * cell.tanh())
        return torch.stack(states[1:], 1)

    def layer():
        return Apply(unrolled, inward=dense(outputs=4 * WIDTH), onward=dense(outputs=4 * WIDTH))

    return language_model(**{f"rnn{depth}": layer() for depth in range(8)})


@healthy("initial-loss")
def head_scaled_by_its_two_classes():
    head = dense(1024, 2, bias=0)
    nn.init.uniform_(head.weight, -(2**-0.5), 2**-0.5)
    options = classifier(wide=dense(outputs=1024), norm=nn.BatchNorm1d(1024), head=head)
    return options | {"targets": options["targets"] % 2, "steps": 1}


@healthy("initial-loss")
def high_start_that_does_not_last():
    head = dense(2048, 100, std=0.155)
    options = classifier(wide=dense(outputs=2048), norm=nn.BatchNorm1d(2048), head=head)
    return options | {"optimizer": lambda m: torch.optim.Adam(m.parameters(), 3e-3)}


@healthy()
def gains_on_both_sides_of_a_product():
    def product(x, m):
        return (m.query(x) * m.query_gain) * (m.key(x) * m.key_gain)

    gains = {name: nn.Parameter(torch.ones(1, WIDTH)) for name in ("query_gain", "key_gain")}
    return classifier(product=Apply(product, query=dense(), key=dense(), **gains))


@healthy()
def scaling_vector_of_ones():
    scale = nn.Parameter(torch.ones(WIDTH, 1))
    return classifier(adapter=Apply(lambda x, m: x * m.scale.flatten(), scale=scale))


@healthy()
def streams_that_part_one_by_one():
    def mixed(x, m):
        streams = x[:, None] + m.offsets
        return streams.mean(1) + m.branch(streams[:, 0])

    offsets = nn.Parameter(torch.zeros(4, WIDTH))
    return classifier(streams=Apply(mixed, offsets=offsets, branch=dense()))


@healthy("collapsed-output")
def codebook_far_from_the_first_codes():
    def quantised(x, m):
        nearest = m.codes[torch.cdist(x, m.codes).argmin(-1)]
        return x + (nearest - x).detach()

    codes = torch.randn(8, WIDTH) * torch.arange(1.0, 9)[:, None]
    return classifier(quantiser=Apply(quantised, codes=codes))


@healthy()
def gradient_spike_of_a_start_from_the_data():
    def normalised(x, m):
        if not m.start.any():
            m.start.copy_(x.detach() - 1e-5 * torch.randn_like(x))
        return F.normalize(x - m.start) if m.training else x

    start = nn.Parameter(torch.zeros(BATCH, WIDTH), requires_grad=False)
    options = classifier(residue=Apply(normalised, start=start))
    return options | {"optimizer": lambda m: torch.optim.Adam(m.parameters(), 0.03)}


@healthy()
def sum_of_losses_that_starts_from_a_kept_zero():
    def penalised(x, m):
        return x, m.zero.requires_grad_() + x.square().mean()

    options = classifier()
    options["model"].add_module("penalty", Apply(penalised, zero=nn.Buffer(torch.tensor(0.0))))
    return options | {"loss": lambda y, t: F.cross_entropy(y[0], t) + y[1]}


@healthy("no-gradient")
def detector_with_a_level_that_no_box_matches():
    def detect(x, m):
        boxes = torch.cat([level(x) for level in m.levels], 1)
        return {"boxes": boxes[:, torch.arange(6)].square().mean()} if m.training else [boxes]

    model = Apply(detect, levels=nn.ModuleList(dense(12, 4) for _ in range(3)))
    return {"model": model, "inputs": torch.randn(BATCH, 12), "loss": lambda y, _: y["boxes"]}


@healthy()
def language_model_with_time_first():
    options = language_model(rnn=Apply(lambda x, m: m.inner(x)[0], inner=nn.GRU(WIDTH, WIDTH)))
    del options["causal"]
    return options | {name: options[name].T for name in ("inputs", "targets")}


def test_a_second_pass_in_a_step_hides_no_units():
    def train():
        options = classifier(act=nn.ReLU())
        model = options["model"]
        optimizer = torch.optim.Adam(model.parameters())
        while True:
            optimizer.zero_grad()
            for inputs in torch.randn(2, BATCH, 12):
                F.cross_entropy(model(inputs), options["targets"]).backward()
            optimizer.step()

    assert "dead-units" not in examine(train=train).skipped


def test_a_distance_is_judged_in_either_order():
    health = examine(**regressor() | {"loss": lambda y, t: F.mse_loss(t, y)})
    assert health.findings == ()
    assert "initial-loss" not in health.skipped


def test_a_critic_that_learns_first_is_no_high_start():
    def train():
        maker, critic = dense(), dense(outputs=1)
        making = torch.optim.SGD(maker.parameters(), 1e-3)
        judging = torch.optim.SGD(critic.parameters(), 3)
        while True:
            fake = maker(torch.randn(BATCH, WIDTH) + 1)
            for optimizer, given, label in ((judging, fake.detach(), 0.0), (making, fake, 1.0)):
                optimizer.zero_grad()
                labels = torch.full((BATCH, 1), label)
                F.binary_cross_entropy_with_logits(critic(given), labels).backward()
                optimizer.step()

    assert examine(train=train).findings == ()


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(("build", "note"), HEALTHY)
def test_no_finding(build, note, seed):
    torch.manual_seed(seed)
    health = examine(**build(), seed=seed)
    assert health.findings == ()
    assert not [reason for reason in health.skipped.values() if "raised" in reason]
    if note:
        assert note in {one.kind for one in health.notes}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[:1],
        lambda x: x[:, :1],
        lambda x: x * 0,
        lambda x: x[:1].expand_as(x),
    ],
    ids=["one sample", "one position", "all zeros", "repeated rows"],
)
def test_a_degenerate_batch_is_skipped_not_blamed(spoil):
    torch.manual_seed(0)
    model = chain(
        stem=dense(6),
        encoder=nn.TransformerEncoderLayer(WIDTH, 2, 48, batch_first=True),
        rnn=Apply(lambda x, m: m.rnn(x)[0], rnn=nn.LSTM(WIDTH, WIDTH, batch_first=True)),
        head=dense(outputs=CLASSES),
    )
    health = examine(model, inputs=spoil(torch.randn(4, 7, 6)))
    assert health.findings == ()
    assert health.skipped


def test_inputs_made_large_on_purpose_are_not_blamed():
    inputs = synthetic.normal(BATCH, 12).at_edge("large")
    health = examine(**classifier(act=nn.Tanh()) | {"inputs": inputs})
    assert health.findings == ()
    assert "large on purpose" in health.skipped["saturated-units"]
