"""Writing a dump folder, and reading it back."""

import gc
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from pytest_modelhealth import DumpAnalyzer, ModelHealthError
from pytest_modelhealth.dump.disk.schema import SchemaError, decode
from pytest_modelhealth.dump.records import Header, Node, Record
from pytest_modelhealth.dump.storage import FolderStore
from tests.support.dumps import add_step, analyzer, build, contents

STEPS = [{"fc.weight": np.full((2, 3), step + 0.5), "fc:output": [1.0, step]} for step in range(3)]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and limits")


def test_a_saved_dump_equals_the_one_in_memory(tmp_path):
    record = build(STEPS, folder=tmp_path)
    dump = DumpAnalyzer(tmp_path)
    assert contents(dump) == contents(analyzer(STEPS)) == contents(DumpAnalyzer._of([record]))
    assert dump._records[0].header == record.header
    assert dump.partial is None


@pytest.mark.parametrize(
    "value",
    [
        np.float16(2),
        np.array([True, False]),
        np.array([2**60 + 1]),
        np.arange(6, dtype=">f4").reshape(2, 3).T,
        np.array([1 + 2j], dtype=np.complex64),
        np.array([np.nan, -np.inf]),
    ],
)
def test_values_keep_their_type_and_shape(tmp_path, value):
    build([{"fc:output": value}], folder=tmp_path)
    saved = DumpAnalyzer(tmp_path).select_tensors("fc")[0].value()
    assert (saved.dtype.name, saved.shape) == (value.dtype.name, value.shape)
    np.testing.assert_array_equal(saved, value)


def test_probes_and_losses_may_hold_nan_and_numpy_numbers(tmp_path):
    record = Record(store=FolderStore(tmp_path))
    add_step(record, 0, STEPS[0], loss=math.inf)
    record.header.probes["p"] = [{"a": math.nan, "b": np.float32(2)}]
    record.store.finish(record.header)
    (saved,) = DumpAnalyzer(tmp_path)._records
    assert math.isnan(saved.header.probes["p"][0]["a"]) and saved.header.probes["p"][0]["b"] == 2
    assert saved.step(0).losses == {0: math.inf}


def test_two_optimizers_may_step_out_of_order(tmp_path):
    record = Record(store=FolderStore(tmp_path))
    for step, optimizer in (0, 0), (1, 0), (0, 1):
        add_step(record, step, {f"net{optimizer}.weight": [step + 1.0]}, optimizer=optimizer)
    tensors = DumpAnalyzer(tmp_path).select_tensors("weight")
    assert [(t.name, t.value()[0]) for t in tensors] == [
        ("net0.weight", 1),
        ("net1.weight", 1),
        ("net0.weight", 2),
    ]


def test_absent_fields_take_defaults_and_wrong_types_are_refused():
    header = decode(Header, {"nodes": {"a": {"name": "a", "added_later": 1}}})
    assert header == Header(nodes={"a": Node("a")})
    with pytest.raises(SchemaError, match="run: seed"):
        decode(Header, {"run": {"seed": True}})
    with pytest.raises(SchemaError, match="lacks"):
        decode(Header, {"tensors": [{}]})


def test_a_long_run_takes_constant_memory_and_writes_its_header_once(tmp_path):
    record = Record(store=FolderStore(tmp_path))
    add_step(record, 0, STEPS[0])
    header = (tmp_path / "rank-0/header.json").read_bytes()
    chunk, sizes = record.store.chunks(0)[0], []
    tracemalloc.start()
    try:
        for _ in range(3):
            for _ in range(400):
                record.store.append(record.header, chunk, {0: np.zeros(100)})
            gc.collect()  # also empties the free lists of tuples, which would look like growth
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 8 * 400
    assert (tmp_path / "rank-0/header.json").read_bytes() == header


def earlier(folder):
    return sorted((DumpAnalyzer(one) for one in folder.glob("earlier/*")), key=repr)


def test_earlier_dumps_move_aside_whole_and_other_files_stay(tmp_path):
    for rank in range(2):
        build(STEPS, folder=tmp_path, rank=rank, world_size=2, run_id="first")
    mine = [tmp_path / name for name in ("notes.txt", "rank-0/plot.png", "rank-7/model.pt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    build(STEPS[:2], folder=tmp_path)
    build(STEPS[:1], folder=tmp_path)
    assert DumpAnalyzer(tmp_path).get_iterations() == [0]
    assert [(one.get_ranks(), one.get_iterations(), one.partial) for one in earlier(tmp_path)] == [
        ([0, 1], [0, 1, 2], None),
        ([0], [0, 1], None),
    ]
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_run_with_no_step_leaves_the_earlier_dump_in_place(tmp_path):
    build(STEPS, folder=tmp_path)
    assert build([], folder=tmp_path).store.steps() == []
    assert contents(DumpAnalyzer(tmp_path)) == contents(analyzer(STEPS))


def test_a_recording_follows_its_dump_when_another_takes_the_folder(tmp_path):
    first = build(STEPS[:2], folder=tmp_path, finish=False)
    build(STEPS[::-1], folder=tmp_path)
    add_step(first, 2, STEPS[2], loss=1.0)
    first.store.finish(first.header)
    for dump in DumpAnalyzer._of([first]), *earlier(tmp_path):
        assert contents(dump) == contents(analyzer(STEPS))
    assert contents(DumpAnalyzer(tmp_path)) == contents(analyzer(STEPS[::-1]))


def test_a_reader_of_a_replaced_dump_gets_an_error_not_the_new_numbers(tmp_path):
    build(STEPS, folder=tmp_path)
    old = DumpAnalyzer(tmp_path)
    build(STEPS[::-1], folder=tmp_path)
    with pytest.raises(ModelHealthError, match="replaced"):
        old.select_tensors("fc")


@posix_only
def test_a_folder_is_refused_while_another_process_records_into_it(request, tmp_path):
    with start_writer(request, tmp_path) as writer:
        try:
            writer.stdout.readline()
            with pytest.raises(ModelHealthError, match="Another process is recording"):
                FolderStore(tmp_path)
        finally:
            writer.kill()
    build(STEPS, folder=tmp_path)
    assert "did not finish" in earlier(tmp_path)[0].partial


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", ".hidden"])
def test_a_folder_that_is_not_a_dump_is_never_touched(tmp_path, name):
    (tmp_path / name).write_text(json.dumps({"version": 1}))
    for target in tmp_path, tmp_path / name:
        with pytest.raises(ModelHealthError, match="is not a dump"):
            FolderStore(target)
    assert os.listdir(tmp_path) == [name]
    assert json.loads((tmp_path / name).read_text()) == {"version": 1}


def test_stale_and_unfinished_ranks_make_a_partial_dump(tmp_path):
    for rank in range(3):
        build(STEPS, folder=tmp_path, rank=rank, world_size=3, run_id="old")
    build(STEPS, folder=tmp_path, rank=0, world_size=3, run_id="new")
    build(STEPS[:2], folder=tmp_path, rank=2, world_size=3, run_id="new", finish=False)
    dump = DumpAnalyzer(tmp_path)
    assert (dump.get_ranks(), dump.get_iterations(ranks=2)) == ([0, 2], [0, 1])
    assert dump.partial == "The dump is partial: rank 1 wrote nothing and rank 2 did not finish."


def _write_rank(barrier, folder, rank):
    for run in range(10):
        barrier.wait(30)
        build(STEPS, folder=folder / str(run // 2), rank=rank, world_size=4, run_id=str(run))


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ranks_that_start_together_share_the_folder(tmp_path):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)
    ranks = [context.Process(target=_write_rank, args=(barrier, tmp_path, r)) for r in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 4
    dumps = [DumpAnalyzer(path.parent) for path in tmp_path.rglob("manifest.json")]
    assert len(dumps) == 10
    for dump in dumps:
        assert (dump.get_ranks(), dump.partial) == ([0, 1, 2, 3], None)


WRITER = """
import itertools, sys
import numpy as np
from pytest_modelhealth import ModelHealthError
from tests.support.dumps import FolderStore, Record, add_step
record = Record(store=FolderStore(sys.argv[1]))
{setup}
try:
    for step in itertools.count():
        add_step(record, step, {{f"fc{{step % 50}}.weight": np.full(5000, float(step))}})
        print(step, flush=True)
except ModelHealthError as error:
    record.store.finish(record.header)
    sys.exit(str(error))
"""


def start_writer(request, folder, setup=""):
    command = [sys.executable, "-c", WRITER.format(setup=setup), str(folder)]
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command, cwd=request.config.rootpath, stdout=pipe, stderr=pipe, text=True
    )


def assert_holds_steps(folder, printed):
    dump = DumpAnalyzer(folder)
    tensors = dump.select_tensors("weight")
    assert len(printed) <= len(tensors) <= len(printed) + 1
    assert all((tensor.value() == step).all() for step, tensor in enumerate(tensors))
    assert "did not finish" in dump.partial


@posix_only
@pytest.mark.parametrize("steps", [1, 17, 60])
def test_a_killed_writer_leaves_every_finished_step(request, tmp_path, steps):
    with start_writer(request, tmp_path) as writer:
        printed = [writer.stdout.readline() for _ in range(steps)]
        writer.kill()
        printed += writer.stdout.readlines()
    assert_holds_steps(tmp_path, printed)


@posix_only
def test_a_write_that_runs_out_of_space_is_a_clear_error(request, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))"
    printed, error = start_writer(request, tmp_path, limit).communicate()
    assert error.startswith("Cannot write") and "disk has space" in error
    assert printed.split() == ["0", "1", "2"]
    assert_holds_steps(tmp_path, printed.split())


def test_torn_writes_after_the_last_step_are_ignored(tmp_path):
    build(STEPS, folder=tmp_path, finish=False)
    for path in tmp_path.glob("rank-0/*.bin"):
        path.write_bytes(path.read_bytes() + b"\x01" * 20)
    assert contents(DumpAnalyzer(tmp_path)) == contents(analyzer(STEPS))
