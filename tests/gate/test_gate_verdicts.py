import json

import pytest
import torch

from tests.support.gated import Project


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)


@pytest.fixture(scope="module")
def recorded():
    """The baseline's files, so that only the first test has to make them."""
    return {}


@pytest.fixture
def gated(project, recorded):
    if not recorded:
        project.update().assert_outcomes(passed=1)
        recorded.update(project.baselines())
    project.folder.mkdir(exist_ok=True)
    for name, content in recorded.items():
        (project.folder / name).write_bytes(content)
    return project


def test_an_unchanged_model_costs_one_run_and_two_under_another_seed(gated):
    gated.gate().assert_outcomes(passed=1)
    assert gated.runs == 1
    gated.gate("--modelhealth-seed=99").assert_outcomes(passed=1)
    assert gated.runs == 2


def test_another_thread_count_costs_one_run_and_changes_no_byte(project):
    project.mark("inputs=synthetic.normal(2048, 8), checks=[]")
    project.update()
    before, threads = project.baselines(), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        project.gate().assert_outcomes(passed=1)
        assert project.runs == 1
        project.update("--modelhealth-seed=5").assert_outcomes(passed=1)
    finally:
        torch.set_num_threads(threads)
    assert project.baselines() == before


def test_weights_drawn_in_another_order_match_after_a_run_from_shared_weights(gated):
    gated.edit("reordered")
    gated.gate().stdout.fnmatch_lines(["*matches its baseline (2 runs)*"])
    gated.mark("optimizer=lambda m: torch.optim.Adam(m.parameters(), betas=(0.8, 0.999))")
    gated.gate().assert_outcomes(failed=1)
    assert (gated.findings(), gated.runs) == ([("drift", "optimizer")], 4)


def test_a_lost_residual_is_blocked_with_its_line_and_can_be_accepted(gated):
    gated.edit("residual")
    result = gated.gate()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "E   drift in blocks.1: its input is as before, and its output differs by *",
            "E *layer *measure *before *after *change",
            "E *blocks.2.norm *input *",
            "E *nets.py:*update = torch.tanh(*",
            "E   To accept the change: pytest test_it.py::test_net --modelhealth-update",
        ]
    )
    result.stdout.no_fnmatch_line("E *stem *input*")
    gated.run().assert_outcomes(passed=1)
    gated.run("test_it.py::test_net", "--modelhealth-update").assert_outcomes(passed=1)
    gated.gate().assert_outcomes(passed=1)


@pytest.mark.parametrize("edit, layer", [("frozen", "stem"), ("shared", "blocks.1.norm")])
def test_a_change_of_structure_fails_in_one_run(gated, edit, layer):
    gated.edit(edit)
    gated.gate().assert_outcomes(failed=1)
    assert (gated.findings(), gated.runs) == ([("structure", layer)], 1)


def test_a_waiver_hides_its_cause_and_symptoms_but_no_other_cause(gated):
    gated.mark('allow=[Allow("drift", "blocks.1", reason="on purpose")]')
    gated.gate().stdout.fnmatch_lines(["*Allow for blocks.1 is no longer needed*"])
    gated.edit("residual")
    gated.gate().assert_outcomes(passed=1)
    gated.edit("residual", "init")
    gated.gate().assert_outcomes(failed=1)
    assert gated.findings() == [("drift", "head")]


@pytest.mark.parametrize("second", ["residual", "skip"])
def test_an_allowed_initialisation_hides_no_change_behind_it(gated, second):
    gated.mark('allow=[Allow("drift", "stem", reason="on purpose")]')
    gated.edit("stem")
    gated.gate().assert_outcomes(passed=1)
    assert "drift" not in gated.report()[0]["skipped"]
    assert len([one for one in gated.report()[0]["notes"] if one["layer"] == "stem"]) == 2
    gated.edit("stem", second)
    gated.gate().assert_outcomes(failed=1)
    assert gated.findings()[0][1].startswith("blocks.")


TOWERS = """
from torch import nn
from nets import EDITS, Block

class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        def tower(name):
            width = 24 if f"wide-{name}" in EDITS else 16
            stem = nn.Linear(8, width), nn.Linear(width, 16)
            return nn.Sequential(*stem, Block(name not in EDITS), nn.Linear(16, 4))
        self.left, self.right = tower("left"), tower("right")

    def forward(self, x):
        return torch.cat([self.left(x), self.right(x)], -1)

ALLOW = [Allow(kind, "left", reason="new") for kind in ("drift", "structure")]

@model_health(model=Towers, allow=ALLOW)
def test_net(): ...
"""


def test_a_waiver_in_one_tower_leaves_the_other_to_be_judged(project):
    project.write(TOWERS)
    project.update()
    for first in ("left", "wide-left"):
        project.edit(first)
        project.gate().assert_outcomes(passed=1)
        assert "allowed change in left" in project.report()[0]["skipped"]["drift"]
        project.edit(first, "right")
        project.gate()
        assert project.findings() == [("drift", "right.2")]
    project.write(TOWERS.replace('("drift", "structure")', '["structure"]'))
    project.edit("wide-left", "left")
    project.gate()
    assert project.findings() == [("drift", "left.2")]


def test_a_waiver_hides_no_second_change_downstream(gated):
    gated.mark('allow=[Allow("drift", "blocks.1", reason="on purpose")]')
    gated.edit("residual", "flipped")
    gated.gate().assert_outcomes(failed=1)
    assert gated.findings() == [("drift", "blocks.2")]


def test_an_allowed_freeze_or_rate_hides_no_other_change_of_the_optimizer(gated):
    def mark(allow, optimizer):
        gated.mark(f"allow=[Allow({allow}, reason='so')], optimizer=lambda m: {optimizer}")

    gated.edit("frozen")
    mark("'structure', 'stem'", "torch.optim.SGD(m.parameters(), lr=1e-3)")
    gated.gate().stdout.fnmatch_lines(["E   drift in *update rms*"])
    gated.edit()
    groups = (
        "torch.optim.Adam([dict(params=m.stem.parameters()), dict(params=m.head.parameters(), "
        "lr=5e-3), dict(params=m.blocks.parameters())], {})"
    )
    mark("'drift', 'head'", groups.format("lr=1e-3"))
    gated.gate().assert_outcomes(passed=1)
    mark("'drift', 'head'", groups.format("lr=1e-3, eps=1"))
    gated.gate()
    assert ("drift", "optimizer") in gated.findings()


def test_an_update_lists_what_it_accepts(gated):
    gated.edit("frozen", "residual")
    result = gated.update("--modelhealth-report=report.md")
    result.stdout.fnmatch_lines(["*Accepted: structure in stem*", "*Accepted: drift in blocks.1*"])
    gate = gated.report()[0]["gate"]
    assert (gate["status"], len(gate["accepted"])) == ("baseline updated", 2)
    assert "Accepted: structure in stem" in (gated.path / "report.md").read_text()
    gated.update("--modelhealth-steps=2").stdout.fnmatch_lines(["*Accepted: the steps went from*"])


def test_a_waived_change_of_structure_leaves_the_drift_to_be_judged(gated):
    gated.mark('allow=[Allow("structure", "stem", reason="fine-tuning")]')
    gated.edit("frozen")
    gated.gate().assert_outcomes(passed=1)
    gated.edit("frozen", "residual")
    gated.gate()
    assert gated.findings() == [("drift", "blocks.1")]


@pytest.mark.parametrize(
    "tolerance, outcome", [("50", "passed"), ('{"**": 50}', "passed"), ('{"stem": 50}', "failed")]
)
def test_tolerance_widens_the_band_where_it_applies(gated, tolerance, outcome):
    gated.mark(f"tolerance={tolerance}")
    gated.edit("init")
    gated.gate().assert_outcomes(**{outcome: 1})


def test_a_tolerance_for_no_layer_is_noted(gated):
    gated.mark('tolerance={"haed": 2}')
    gated.gate()
    assert "Did you mean 'head'" in gated.report()[0]["notes"][0]["message"]


def test_a_test_is_gated_only_where_the_folder_exists(project):
    result = project.gate()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*not gated*"])
    project.folder.mkdir()
    result = project.gate()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*has no baseline*--modelhealth-update*"])


def test_other_steps_shapes_or_precision_are_not_comparable(gated):
    for options in ("steps=2", "inputs=synthetic.normal(16, 8)", 'precision="bf16"'):
        gated.mark(options)
        result = gated.gate()
        result.assert_outcomes(failed=1)
        result.stdout.fnmatch_lines(["E*not comparable*went from*"])


def test_a_baseline_with_conflict_markers_fails_until_it_is_written_again(gated):
    good = gated.baseline.read_text()
    gated.baseline.write_text(f"<<<<<<< ours\n{good}=======\n{good}>>>>>>> theirs\n")
    result = gated.gate()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*merge-conflict markers, from line 1*"])
    gated.update()
    assert gated.baseline.read_text() == good


def test_a_baseline_saved_on_windows_matches_and_is_left_alone(gated):
    saved = gated.baseline.read_text().replace("\n", "\r\n").encode("utf-8-sig")
    gated.baseline.write_bytes(saved)
    gated.gate().assert_outcomes(passed=1)
    gated.update()
    assert gated.baseline.read_bytes() == saved


def test_a_test_that_fails_for_another_reason_writes_no_baseline(project):
    project.write("def test_net(): assert False")
    project.update().assert_outcomes(failed=1)
    project.mark()
    project.edit("cut")
    project.update().assert_outcomes(failed=1)
    assert not project.folder.exists()


def test_a_test_that_fails_without_raising_or_after_its_body_writes_no_baseline(project):
    project.write(
        """
        import unittest

        class TestOld(unittest.TestCase):
            def test_fails(self): self.fail()
            def test_skips(self): self.skipTest("late")
            def test_part_fails(self):
                with self.subTest(): self.fail()

        @pytest.fixture
        def broken():
            yield
            raise OSError

        def test_teardown_fails(broken): ...

        @pytest.mark.xfail(strict=True)
        def test_should_fail(): ...

        def test_passes(): ...
        """
    )
    project.update()
    assert "test_passes" in project.baseline.name


@pytest.mark.parametrize("edit", ["nan", "cut"])
def test_the_gate_needs_no_check_to_block_a_broken_model(gated, edit):
    gated.mark("checks=[]")
    gated.edit(edit)
    gated.gate().assert_outcomes(failed=1)
    assert gated.findings()[0][0] == "drift"


def test_callbacks_act_on_every_run_and_only_the_tests_own_is_judged(project):
    project.pytester.makeconftest(
        """
        def pytest_modelhealth_run_start(model): model.head.weight.data *= 3
        def pytest_modelhealth_check(): print("heard check")
        def pytest_modelhealth_run_end(health): print("heard end", *health.findings)
        """
    )
    output = project.update("-s").stdout.str()
    assert (output.count("heard check"), output.count("heard end"), project.runs) == (1, 1, 4)
    assert initial_rms_of_head(project) == pytest.approx(3 / 48**0.5, rel=0.1)
    project.edit("residual")
    project.gate("-s").stdout.fnmatch_lines(["*heard end Finding(kind='drift'*"])


def test_a_callback_alters_an_instance_once(project):
    project.pytester.makeconftest(
        "def pytest_modelhealth_run_start(model): model.head.weight.data *= 3"
    )
    project.mark("model=Net()")
    project.update().assert_outcomes(passed=1)
    assert initial_rms_of_head(project) == pytest.approx(3 / 48**0.5, rel=0.25)


def initial_rms_of_head(project):
    cell = json.loads(project.baseline.read_text())["layers"][-1]["parameters"]["weight"]["init"]
    return cell[0] if isinstance(cell, list) else cell


def test_an_unseeded_instance_is_compared_by_value_from_shared_weights(project):
    project.mark("model=Net()")
    project.update()
    before = project.baselines()
    project.gate().stdout.fnmatch_lines(["*matches its baseline (2 runs)*"])
    project.update()
    assert project.baselines() == before
    project.edit("skip")
    project.gate()
    assert project.findings() == [("drift", "blocks.1")]


def test_an_unseeded_batch_leaves_only_wide_bands_and_says_so(project):
    project.mark("inputs=torch.randn(32, 8)")
    project.update()
    before = project.baselines()
    project.gate().assert_outcomes(passed=1)
    (test,) = project.report()
    assert "the batch is not that of the baseline" in test["skipped"]["drift"]
    assert test["gate"]["status"] == "partly compared" and "matches" not in test["gate"]["message"]
    project.update()
    assert project.baselines() == before
    project.edit("init", "residual")
    project.gate().assert_outcomes(failed=1)


def test_an_instance_is_gated_around_its_own_weights(project):
    project.write("torch.manual_seed(3)\n@model_health(model=Net())\ndef test_net(): ...")
    project.update()
    project.gate().assert_outcomes(passed=1)
    assert project.report()[0]["gate"]["runs"] == 1
    project.edit("residual")
    project.gate()
    assert project.findings() == [("drift", "blocks.1")]


def test_a_change_in_the_backward_pass_alone_is_named_where_it_begins(gated):
    gated.edit("skip")
    gated.gate().assert_outcomes(failed=1)
    assert gated.report()[0]["findings"][0]["layer"] == "blocks.1"
