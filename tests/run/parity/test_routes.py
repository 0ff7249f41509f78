"""The comparisons that run on copies of a model, and the ways to declare them."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_modelhealth import Allow, ModelHealthError, examine, parity
from pytest_modelhealth.cli import main
from tests.support import project
from tests.support.parts import Apply, chain, classifier, dense, residual

KINDS = ["mismatch", "ignored-option"]


def compared(*comparisons, **options):
    options = {"checks": KINDS, "steps": 1, **options}
    return examine(compare=comparisons, **options)


def found(*comparisons, **options):
    return [(one.kind, one.layer) for one in compared(*comparisons, **options).findings]


def in_halves(model, x):
    return torch.cat([model(half) for half in x.chunk(2)])


def centred():
    return classifier(centre=Apply(lambda x: x - x.mean(0)), drop=nn.Dropout())


def test_a_route_that_agrees_is_quiet_with_dropout_in_the_model():
    assert not found(parity.route(in_halves), **classifier(act=nn.GELU(), drop=nn.Dropout()))


def test_a_route_names_the_first_layer_that_differs():
    assert found(parity.route(in_halves), **centred()) == [("mismatch", "centre")]


def test_a_finding_says_which_samples_differ():
    def spoiled(model, x):
        return model(x) * (torch.arange(len(x)) != 5)[:, None]

    (finding,) = compared(parity.route(spoiled), **classifier()).findings
    assert "parity.route(spoiled), the prediction differs" in finding.message
    assert "in sample 5" in finding.message


@pytest.mark.parametrize(("shift", "count"), [(0, 0), (1, 1)])
def test_two_routes_may_return_something_else_than_the_prediction(shift, count):
    ids = parity.route(lambda m, x: m(x).argmax(1), lambda m, x: m(x).exp().argmax(1) + shift)
    assert len(found(ids, **classifier())) == count


def test_a_route_of_another_shape_is_a_mismatch():
    (finding,) = compared(parity.route(lambda m, x: m(x)[:2]), **classifier()).findings
    assert "shape [2, 4] for [16, 4]" in finding.message


def test_a_route_may_differ_at_padded_positions():
    mask = torch.arange(6) < torch.tensor([[6], [3], [4]])
    options = {
        "model": Apply(lambda x, mask, m: m.layer(x), layer=dense(8)),
        "inputs": (torch.randn(3, 6, 8), mask),
        "padding_mask": 1,
    }
    assert not found(parity.route(lambda m, x, mask: m(x, mask) * mask[..., None]), **options)
    assert found(parity.route(lambda m, x, mask: m(x, mask) * ~mask[..., None]), **options)


def test_a_loss_that_reads_padded_positions_does_not_count_where_those_differ():
    def forward(x, mask, m):
        y = m.layer(x).masked_fill(~mask[..., None], m.filling)
        return y, y.square().mean()

    mask = torch.arange(6) > torch.tensor([[-1], [1], [2]])
    model = Apply(forward, layer=dense(8), filling=0.0)
    filled = parity.variant(lambda model: setattr(model, "filling", 1.0))
    assert not found(filled, model=model, inputs=(torch.randn(3, 6, 8), mask), padding_mask=1)


def test_a_wrong_backward_pass_is_named_in_a_layer_with_no_weights():
    def cut(model):
        model.act.function = lambda x: x + (x.tanh() - x).detach()

    options = classifier(block=residual(dense()), act=Apply(torch.tanh))
    assert found(parity.variant(cut), **options) == [("mismatch", "act")]


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = dense(), dense(outputs=4), nn.Linear(4, 32, bias=False)
        nn.init.zeros_(self.up.weight)
        self.is_merged = False

    def forward(self, x):
        return self.base(x) if self.is_merged else self.base(x) + 2 * self.up(self.down(x))

    def merge(self, scale):
        self.base.weight += scale * self.up.weight @ self.down.weight
        self.base.bias += scale * self.up.weight @ self.down.bias
        self.is_merged = True


@pytest.mark.parametrize("scale", [2, 1])
def test_an_adapter_that_starts_at_zero_is_judged_when_merged(scale):
    merged = parity.variant(lambda model: model.adapted.merge(scale))
    options = classifier(adapted=Adapted(), act=nn.GELU())
    assert found(merged, **options) == [("mismatch", "adapted.base")] * (scale != 2)


def test_a_variant_that_stores_a_merged_weight_beside_the_others_is_quiet():
    def forward(x, m):
        return x @ (m.first.weight @ m.second.weight if m.merged is None else m.merged)

    def merge(model):
        model.both.merged = model.both.first.weight @ model.both.second.weight

    both = Apply(forward, first=dense(), second=dense(), merged=None)
    assert not found(parity.variant(merge), **classifier(both=both))


def test_a_variant_whose_layers_differ_is_quiet():
    def fused(model):
        model.stem, model.norm = nn.utils.fuse_linear_bn_eval(model.stem, model.norm), nn.Dropout()

    assert not found(parity.variant(fused), **classifier(norm=nn.BatchNorm1d(32)))


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        nn.Sequential,
        lambda model: model.double(),
        lambda model: model.bfloat16(),
        lambda model: torch.jit.trace(model, torch.randn(2, 12)),
        lambda model: torch.compile(model, backend="eager"),
    ],
    ids="copied wrapped double half traced compiled".split(),
)
def test_a_variant_that_computes_the_same_is_quiet(change):
    assert not found(parity.variant(change), **classifier(act=nn.GELU(), drop=nn.Dropout()))


def test_a_wrapped_variant_keeps_the_names_of_its_layers():
    def wrapped(model):
        model.act.approximate = "tanh"
        return nn.Sequential(model)

    assert found(parity.variant(wrapped), **classifier(act=nn.GELU())) == [("mismatch", "act")]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_is_judged_in_training_mode(is_reentrant):
    def forward(x, m):
        saves = m.saves and m.training
        return checkpoint(m.layer, x, use_reentrant=is_reentrant) if saves else m.layer(x)

    options = classifier(drop=nn.Dropout())
    options["model"].stem = Apply(forward, layer=dense(12), saves=False)
    findings = compared(
        parity.variant(lambda m: setattr(m.stem, "saves", True)), **options
    ).findings
    assert [one.layer for one in findings] == ["stem.layer"] * is_reentrant
    assert all("in training mode, the gradient of stem.layer" in one.message for one in findings)


def test_a_compiled_model_is_quiet():
    assert not found(parity.compiled(backend="aot_eager"), **classifier(drop=nn.Dropout()))


def test_a_layer_that_compiles_to_something_else_is_named():
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            node.target = torch.relu if node.target is torch.tanh else node.target
        graph.recompile()
        return graph

    options = classifier(act=Apply(torch.tanh))
    assert found(parity.compiled(backend=backend), **options) == [("mismatch", "act")]


def padded_labels():
    return torch.randint(4, (16,)).masked_fill(torch.arange(16) > 10, -100)


@pytest.mark.parametrize("parts", [2, 3, 4])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulation_weighs_parts_with_unequal_padding(parts, reduction):
    options = classifier(
        norm=nn.BatchNorm1d(32), other=nn.BatchNorm1d(32, track_running_stats=False)
    ) | {"targets": padded_labels(), "loss": nn.CrossEntropyLoss(reduction=reduction)}
    health = compared(parity.accumulated(parts), **options)
    assert not health.findings
    assert any("only when weighted" in one.message for one in health.notes) == (reduction == "mean")


@pytest.mark.parametrize("has_loss", [True, False])
def test_accumulation_names_a_layer_that_mixes_the_samples(has_loss):
    options = centred() | ({} if has_loss else {"loss": None, "targets": None})
    assert found(parity.accumulated(), **options) == [("mismatch", "centre")]


def test_accumulation_names_a_loss_that_divides_twice():
    options = classifier() | {"loss": lambda y, t: F.cross_entropy(y, t) / len(y)}
    assert found(parity.accumulated(), **options) == [("mismatch", "loss")]


@pytest.mark.parametrize("uses_count", [True, False])
def test_a_model_that_is_told_the_count_of_labels_must_use_it(uses_count):
    class Model(nn.Linear):
        def forward(self, x, labels, num_items_in_batch=None):
            count = (uses_count and num_items_in_batch) or (labels >= 0).sum()
            return F.cross_entropy(super().forward(x), labels, reduction="sum") / count

    inputs = {"x": torch.randn(16, 8), "labels": padded_labels()}
    assert bool(found(parity.accumulated(), model=Model(8, 4), inputs=inputs)) != uses_count


class Scaled(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.layer, self.inner = dense(), inner

    def forward(self, x, scale=1.0, shift=0.0, flip=False):
        x = self.layer(x) + shift
        return self.inner(x, scale=scale, flip=False) if self.inner else x


@pytest.mark.parametrize(
    ("changed", "layers"),
    [({"shift": 1.0}, []), ({"scale": 2.0}, ["inner"]), ({"flip": True}, [""])],
)
def test_an_ignored_option_is_followed_to_the_last_layer_that_gets_it(changed, layers):
    options = {"model": Scaled(Scaled()), "inputs": (torch.randn(8, 32), 1.5, 0.5)}
    assert found(parity.differs(**changed), **options) == [("ignored-option", x) for x in layers]


@pytest.mark.parametrize(
    ("comparison", "options", "words"),
    [
        (parity.differs(inptu=1), {}, "forward takes no inptu. Did you mean 'input'"),
        (parity.route(lambda model, x: None), {}, "no tensor.*against="),
        (parity.route("no_such.module"), {}, "no_such"),
        (parity.accumulated(17), {}, "inputs= with 17 or more"),
        (parity.accumulated(), {"batch_dim": None}, "batch_dim=None"),
        (parity.training(print), {}, "Pass the first as train="),
        (parity.cached, {}, r"such as \[parity.cached\(\)\]"),
    ],
)
def test_what_cannot_apply_is_an_error_that_says_what_to_pass(comparison, options, words):
    with pytest.raises(ModelHealthError, match=words):
        compared(comparison, **classifier() | options)


def test_a_model_that_does_not_repeat_itself_does_not_pass():
    noise = Apply(lambda x: x + torch.randn(x.shape, generator=source))
    source = torch.Generator()
    with pytest.raises(ModelHealthError, match="rounding alone"):
        compared(parity.route(lambda m, x: m(x)), **classifier(noise=noise))


@pytest.mark.parametrize(
    "make",
    [
        lambda: parity.route(3),
        lambda: parity.variant(None),
        lambda: parity.accumulated(1),
        lambda: parity.training([]),
        parity.differs,
    ],
)
def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises(ModelHealthError, match=r"parity\.\w+ (takes|needs)"):
        make()


def test_waivers_and_checks_know_the_kinds():
    halves = parity.route(in_halves)
    assert not found(halves, allow=Allow("mismatch", "centre", reason="meant"), **centred())
    health = compared(halves, checks=["nonfinite"], **centred())
    assert not health.findings
    assert [one.message for one in health.notes] == [
        "parity.route(in_halves) is unused, as checks= leaves out mismatch"
    ]
    with pytest.raises(ModelHealthError, match=r"has no parity\.differs"):
        examine(checks=["ignored-option"], **classifier())


def test_the_model_and_the_run_are_as_without_comparisons():
    options = classifier(drop=nn.Dropout())
    options["model"].kept = options["model"].head.weight * 2  # deepcopy refuses such a tensor
    before, state = copy.deepcopy(options["model"].state_dict()), torch.get_rng_state()
    plain = compared(**options | {"checks": None})
    health = compared(parity.variant(lambda m: m.double()), parity.accumulated(), **options)
    torch.testing.assert_close(options["model"].state_dict(), before, rtol=0, atol=0)
    assert torch.equal(health.prediction, plain.prediction)
    assert torch.equal(torch.get_rng_state(), state)


def test_beside_a_training_function():
    def train():
        options = centred()
        optimizer = torch.optim.SGD(options["model"].parameters(), lr=0.1)
        while True:
            optimizer.zero_grad()
            F.cross_entropy(options["model"](options["inputs"]), options["targets"]).backward()
            optimizer.step()

    comparisons = parity.accumulated(), parity.compiled(backend="eager")
    assert found(*comparisons, train=train) == [("mismatch", "centre")]


def test_a_loss_that_calls_only_parts_of_the_model():
    options = {
        "model": chain(first=dense(), act=nn.GELU()),
        "inputs": torch.randn(8, 32),
        "compute_loss": lambda model, x, _: model.act(model.first(x)).square().mean(),
    }
    swapped = parity.variant(lambda model: setattr(model, "act", nn.ReLU()))
    assert found(swapped, parity.accumulated(), **options) == [("mismatch", "act")]


def test_making_a_comparison_imports_no_framework():
    code = (
        "import sys; from pytest_modelhealth import model_health, parity;"
        "model_health(compare=[parity.cached(), parity.compiled(), parity.route(print)]);"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_marks_accumulate_and_a_route_that_raises_shows_its_traceback(pytester, capsys):
    tests = """
        from pytest_modelhealth import parity
        def doubled(model, x):
            return 2 * model(x)
        def broken(model, x):
            return 1 / 0
        @model_health(compare=parity.route(doubled))
        @model_health(model=mlp, compare=[parity.accumulated()])
        def test_both(): ...
        @model_health(model=mlp, compare=[parity.route(broken)])
        def test_broken(): ...
    """
    result = project.run(pytester, tests, "--modelhealth-dump=dumps")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        ["E*mismatch in*route(doubled)*", ">*return 1 / 0", "E*Raised in parity.route(broken)*"]
    )
    assert main(["check", str(next(pytester.path.glob("dumps/*test_both*")))]) == 1
    assert "parity.route(doubled)" in capsys.readouterr().out


def test_option_files_and_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_routes.py").write_text("def negated(model, x):\n    return -model(x)\n")
    (tmp_path / "a.modelhealth.toml").write_text(
        "compare = ['parity.route(\"own_routes.negated\")']\n"
        "model = {_target_ = 'torch.nn.Linear', in_features = 8, out_features = 4}\n"
    )
    flag = "--compare=parity.route('own_routes.negated', against='torch.nn.Linear.forward')"
    assert main(["debug", "a.modelhealth.toml", flag]) == 1
    assert "(and in 1 more like it)" in " ".join(capsys.readouterr().out.split())
