"""A damaged dump gives one clear error, never a wrong number."""

import json
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_modelhealth import DumpAnalyzer, ModelHealthError
from pytest_modelhealth.dump.disk import folder as opening
from pytest_modelhealth.dump.disk.layout import seal
from tests.support.dumps import build, contents

STEPS = [{"fc.weight": np.arange(6.0) + step, "fc:output": [1.0, step]} for step in range(3)]
PART = ["header.json", "index.bin", "statistics.bin", "values.bin"]
FILES = ["manifest.json", *(f"rank-0/{name}" for name in PART)]


@pytest.fixture
def folder(tmp_path):
    build(STEPS, folder=tmp_path / "dump")
    return tmp_path / "dump"


@contextmanager
def fresh_dump(finish=True):
    with tempfile.TemporaryDirectory() as name:
        build(STEPS, folder=name, finish=finish)
        yield Path(name)


def flip(path, position, mask=1):
    content = bytearray(path.read_bytes())
    content[position % len(content)] ^= mask
    path.write_bytes(content)


@pytest.mark.parametrize("name", FILES)
@given(position=st.integers(0, 5000), mask=st.integers(1, 255), finish=st.booleans())
def test_any_altered_byte_is_an_error(name, position, mask, finish):
    with fresh_dump(finish) as folder:
        flip(folder / name, position, mask)
        with pytest.raises(ModelHealthError, match=r"damaged|newer"):
            DumpAnalyzer(folder)


@given(name=st.sampled_from(FILES), cut=st.integers(0, 5000), tail=st.binary(max_size=50))
def test_any_truncation_or_extension_is_an_error(name, cut, tail):
    with fresh_dump() as folder:
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(content + tail if tail else content[: cut % len(content)])
        with pytest.raises(ModelHealthError, match=Path(name).name):
            DumpAnalyzer(folder)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def places(node):
    """Each (container, key) in a JSON tree."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("name", FILES[:2])
@given(position=st.integers(0, 5000), value=json_values)
def test_wrong_json_under_a_right_checksum_never_crashes_the_reader(name, position, value):
    with fresh_dump() as folder:
        content = json.loads((folder / name).read_bytes())
        del content["checksum"]
        original, choices = contents(DumpAnalyzer(folder)), list(places(content))
        node, key = choices[position % len(choices)]
        node[key] = value
        (folder / name).write_bytes(seal(content))
        with suppress(ModelHealthError):
            numbers = [entry[-2:] for entry in contents(DumpAnalyzer(folder))]
            assert numbers == [entry[-2:] for entry in original]


def test_a_large_dump_is_checked_as_it_is_read(folder, monkeypatch):
    monkeypatch.setattr(opening, "_VERIFIED_ON_OPENING", 0)
    flip(folder / "rank-0/values.bin", 0)
    first, second, _ = DumpAnalyzer(folder).select_tensors("fc.weight")
    assert (first.stat("max"), second.value()[0]) == (5, 1)
    with pytest.raises(ModelHealthError, match=r"values\.bin"):
        first.value()


@pytest.mark.parametrize("name", FILES)
def test_a_deleted_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(ModelHealthError, match=Path(name).name):
        DumpAnalyzer(folder)


@pytest.mark.parametrize("name", PART)
def test_a_file_of_another_run_is_an_error(folder, tmp_path, name):
    build(STEPS[::-1], folder=tmp_path / "other")
    shutil.copy(tmp_path / "other/rank-0" / name, folder / "rank-0")
    with pytest.raises(ModelHealthError, match=r"damaged|no rank's part"):
        DumpAnalyzer(folder)


@pytest.mark.parametrize("name", [*FILES, "rank-0"])
def test_a_link_out_of_the_folder_is_an_error(folder, tmp_path, name):
    (folder / name).rename(tmp_path / "outside")
    (folder / name).symlink_to(tmp_path / "outside")
    with pytest.raises(ModelHealthError, match="outside the dump's folder"):
        DumpAnalyzer(folder)


def test_replacing_a_dump_follows_no_link(folder, tmp_path):
    (folder / "rank-0").rename(tmp_path / "outside")
    (folder / "rank-0").symlink_to(tmp_path / "outside")
    build(STEPS[:1], folder=folder)
    assert sorted(path.name for path in (tmp_path / "outside").iterdir()) == PART
    assert DumpAnalyzer(folder).get_iterations() == [0]


def test_a_newer_version_asks_for_an_upgrade(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps({**manifest, "version": 2}))
    with pytest.raises(ModelHealthError, match=r"version 2, which is newer.*Upgrade"):
        DumpAnalyzer(folder)


def test_what_is_not_a_dump_is_told_apart(folder):
    for path, message in [
        (folder / "nowhere", "does not exist"),
        (folder / "manifest.json", "is a file"),
        (folder.parent, "Open one of the dumps inside it"),
    ]:
        with pytest.raises(ModelHealthError, match=message):
            DumpAnalyzer(path)
