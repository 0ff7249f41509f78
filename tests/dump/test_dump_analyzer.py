"""Queries to the dump of a real conv net."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pytest_modelhealth import (
    DumpAnalyzer,
    ModelHealthError,
    TensorChangeAboveThresholdWatchpoint,
    TensorTooLargeWatchpoint,
    cli,
    record,
)
from pytest_modelhealth.dump.statistics import measure_array
from pytest_modelhealth.report.tensorboard import write_tensorboard
from tests.support.convnet import ConvNet, train
from tests.support.dumps import analyzer
from tests.support.paths import ROOT

SAMPLE = ROOT / "tests" / "samples" / "dump-v1"
PARAMETERS = r"\.(weight|bias)$"
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def recorded(folder, **options):
    torch.manual_seed(0)
    model = ConvNet()
    with record(model, to=folder, **options):
        weights = train(model)
    return DumpAnalyzer(summary_dir=folder), weights


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("dump"), keep="**")


@pytest.fixture
def dump(run):
    return run[0]


def names(results):
    return [one.name for one in results]


def node(dump, name):
    return next(one for one in dump.select_nodes(name) if one.name == name)


def test_selecting_conv1(dump):
    tensors = dump.select_tensors(".*conv1.*", use_regex=True, iterations=1)
    suffixes = [":input", ":output", ":output_grad"]
    suffixes += [f".{p}{role}" for p in ("weight", "bias") for role in ("", ":grad", ":update")]
    assert sorted(names(tensors)) == sorted(f"conv1{suffix}" for suffix in suffixes)
    assert {(t.node.name, t.iteration, t.rank, t.slot) for t in tensors} == {("conv1", 1, 0, 0)}
    assert all(t.value().shape == t.shape and t.dtype == "float32" for t in tensors)
    assert dump.select_tensors(".*conv1.*") == dump.select_tensors("conv1", slots=1) == []
    assert dump.select_tensors("CONV1", case_sensitive=False, iterations=[1]) == tensors


@pytest.mark.parametrize("iterations", [None, [1]])
def test_too_large_hits_agree_with_numpy(run, iterations):
    dump, weights = run
    tensors = dump.select_tensors(PARAMETERS, use_regex=True, iterations=iterations)
    assert len(tensors) == 6 * len(iterations or dump.get_iterations())
    for tensor in tensors:
        np.testing.assert_array_equal(tensor.value(), weights[tensor.iteration][tensor.name])
    hits = dump.check_watchpoints([TensorTooLargeWatchpoint(tensors=tensors, abs_mean_gt=0.1)])
    expected = [tensor for tensor in tensors if np.abs(tensor.value()).mean() > 0.1]
    assert [hit.tensor for hit in hits] == expected
    assert 0 < len(hits) < len(tensors)


def test_change_ratios_are_the_same_without_kept_values(dump, tmp_path):
    watch = [TensorChangeAboveThresholdWatchpoint("**", 0)]
    kept, unkept = (
        [hit.get_hit_detail()["abs_mean_update_ratio_gt"] for hit in one.check_watchpoints(watch)]
        for one in (dump, recorded(tmp_path)[0])
    )
    assert len(kept) == 12 and unkept == pytest.approx(kept, rel=1e-5)


def test_the_graph_follows_the_data(dump):
    conv1, block, head = (node(dump, name) for name in ("conv1", "block", "head"))
    assert set(names(dump.get_input_nodes(head))) == {"conv1", "block.1"}
    assert names(dump.get_output_nodes(conv1)) == ["block.0", "head"]
    assert dump.get_input_nodes(conv1) == dump.get_output_nodes(head) == []
    assert (dump.get_input_nodes(block), dump.get_output_nodes(block)) == ([conv1], [head])
    (output,) = conv1.get_output_tensors(iterations=2)
    assert dump.list_affected_nodes(output) == dump.get_output_nodes(conv1)
    assert dump.list_affected_nodes(dump.select_tensors("head.weight")[0]) == [head]


def test_plain_calls_are_nodes(dump):
    (relu,) = dump.select_nodes("relu()")
    assert relu.is_call and names(dump.get_input_nodes(relu)) == ["conv1"]
    (output,) = relu.get_output_tensors()
    assert (output.iteration, output.stat("min")) == (0, 0)


def test_selecting_by_source(dump):
    by_file = dump.select_nodes(r"convnet\.py$", use_regex=True, select_by="code_stack")
    assert {"conv1", "head"} <= set(names(by_file))
    assert names(dump.select_nodes("self.head(", match_target="stack")) == ["head"]
    assert "head.bias:grad" in names(dump.select_tensors("self.head(", select_by="code_stack"))


def test_exported_json_has_shapes_and_source_lines(dump, tmp_path):
    graph = json.loads(Path(dump.export_graphs(tmp_path), "ConvNet.graph.json").read_text())
    assert {"source": "conv1", "target": "head", "shapes": [[6, 4, 5, 5]]} in graph["edges"]
    (head,) = (one for one in graph["nodes"] if one["name"] == "head")
    assert head["output_shapes"] == [[6, 3]] and "self.head(" in head["source"]


def drawn_text(path):
    drawing = json.loads(subprocess.check_output(["dot", "-Tjson", path]))
    return [op["text"] for one in drawing["objects"] for op in one["_ldraw_"] if "text" in op]


@needs_dot
def test_graphviz_draws_the_dot_file_and_names_stay_text(dump, tmp_path):
    dump.export_graphs(tmp_path)
    assert {"conv1 (Conv2d)", "[6, 3]"} <= set(drawn_text(tmp_path / "ConvNet.graph.dot"))
    odd = 'a"];\\N&lt;<b>\\'
    analyzer([{f"{odd}:output": [1.0]}]).export_graphs(tmp_path)
    assert f"{odd} ()" in drawn_text(tmp_path / "model.graph.dot")


def test_each_model_gets_its_own_graph(tmp_path):
    dump = analyzer([{"gen.fc:output": [1.0], "disc.fc:output": [1.0]}])
    header = dump._records[0].header
    header.run.models = {"gen": "Net", "disc": "Net"}
    for one in header.nodes.values():
        one.model = one.name.partition(".")[0]
    dump.export_graphs(tmp_path)
    for model in header.run.models:
        graph = json.loads((tmp_path / f"{model}.graph.json").read_text())
        assert {one["name"] for one in graph["nodes"]} == {model, f"{model}.fc"}


def test_a_tied_parameter_answers_to_each_name():
    dump = analyzer([{"embed.weight": [1.0], "head:output": [1.0]}])
    dump._records[0].header.parameters["embed.weight"].aliases = ["head.weight"]
    (tensor,) = dump.select_tensors("head.weight")
    assert dump.select_tensors("weight") == [tensor]
    assert names(dump.list_affected_nodes(tensor)) == ["embed", "head"]


def test_statistics_total_into_a_csv(tmp_path):
    dump = analyzer([{"w": [value]} for value in (0.0, 7e4, np.nan, np.inf)])
    statistics = dump.select_tensor_statistics()
    assert statistics[0][1][0]["max"] == 7e4
    text = Path(dump.summary_statistics(statistics, out_path=tmp_path)).read_text()
    assert list(csv.reader(text.splitlines()))[1:] == [["0", "w", "0", "4", "1", "1", "2", "1"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"iterations": [1, 7]}, r"iterations \[7\] were not recorded.*\[0, 1, 2\]"),
        ({"ranks": 1}, r"ranks \[1\] were not recorded"),
        ({"iterations": "1"}, "pass an int"),
        ({"select_by": "line"}, "code_stack"),
        ({"use_regex": True}, r"\(\*\.weight\^\)\|\(\*\.bias\^\).*position 1"),
    ],
)
def test_bad_queries_are_clear_errors(dump, arguments, message):
    with pytest.raises(ModelHealthError, match=message):
        dump.select_tensors("(*.weight^)|(*.bias^)", **arguments)


def test_tensorboard_reads_the_events_back(dump, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    write_tensorboard(dump, tmp_path)
    write_tensorboard(dump, tmp_path)
    events = reader.EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("loss")] == [0, 1, 2]
    norms = [np.linalg.norm(t.value()) for t in dump.select_tensors("head.weight:grad")]
    assert [e.value for e in events.Scalars("grad_norm/head.weight")] == pytest.approx(norms)


def test_the_version_1_sample_opens_whole():
    dump = DumpAnalyzer(SAMPLE)
    assert (dump.get_ranks(), dump.get_iterations(), dump.partial) == ([0], [0, 1, 2], None)
    kept = [tensor for tensor in dump.select_tensors("") if tensor.value() is not None]
    assert len(kept) == 3 * 9 and {tensor.node.name for tensor in kept} == {"head"}
    for tensor in kept:
        assert tensor._row == pytest.approx(measure_array(tensor.value()), rel=1e-5, abs=1e-6)
    assert set(names(dump.get_input_nodes(node(dump, "head")))) == {"conv1", "block.1"}


def test_a_dump_is_read_and_judged_without_torch():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "from pytest_modelhealth import DumpAnalyzer, cli\n"
        "print(DumpAnalyzer(sys.argv[1]).select_tensors('head.weight')[0].value().shape)\n"
        "sys.exit(cli.main(['check', sys.argv[1]]))"
    )
    assert "(3, 4)" in subprocess.check_output([sys.executable, "-c", code, SAMPLE], text=True)


def test_a_training_loop_killed_mid_run_leaves_its_steps(request, tmp_path, capsys):
    code = (
        "import sys; from pytest_modelhealth import record\n"
        "from tests.support.convnet import ConvNet, train\n"
        "model = ConvNet()\n"
        "with record(model, to=sys.argv[1], keep='head', steps=10**6):\n"
        "    model.register_forward_pre_hook(lambda *_: print(flush=True))\n"
        "    train(model, 10**6)"
    )
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, cwd=request.config.rootpath, stdout=subprocess.PIPE) as loop:
        assert loop.stdout.read(60)
        loop.kill()
    dump = DumpAnalyzer(tmp_path)
    steps = dump.get_iterations()
    assert len(steps) >= 5 and steps == list(range(len(steps)))
    assert dump.select_tensors("head.weight", iterations=steps[-1])[0].value().shape == (3, 4)
    assert "did not finish" in dump.partial
    assert cli.main(["check", str(tmp_path)]) == 2
    assert "partial" in capsys.readouterr().out


def test_hits_show_as_a_table_under_pytest(pytester):
    pytester.makepyfile(f"""
        from torch import nn
        from pytest_modelhealth import *

        def test_offline():
            dump = DumpAnalyzer({str(SAMPLE)!r})
            assert dump.check_watchpoints([TensorTooLargeWatchpoint("head.weight", 0.01)]) == []

        def watching(rule):
            return model_health(
                model=lambda: nn.Linear(4, 2), inputs=synthetic.normal(8, 4), watch=[rule]
            )

        @watching(TensorTooLargeWatchpoint("bias:grad", max_gt=-9))
        def test_hit(): ...

        @watching(TensorUnchangedWatchpoint("**"))
        def test_first_step_is_no_alarm(): ...
    """)
    result = pytester.runpytest()
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        [
            "E *tensor *step *value *limit",
            "E *head.weight *2 *abs_mean 0.* > 0.01",
            "E *bias:grad *2 *max * > -9",
        ]
    )
