import json
import re
import shutil
from fnmatch import fnmatch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_modelhealth.cli import main
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.gate.alignment import InOrder
from pytest_modelhealth.gate.baseline import read_baseline, write_baseline
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.judgement import judge
from tests.support.gated import Project
from tests.support.paths import ROOT

SAMPLE = ROOT / "tests" / "samples/baseline-v1.json"
TEXT = SAMPLE.read_text()
SECOND = SAMPLE.with_name("baseline-v2.json")
SECOND_TEXT = SECOND.read_text()


@pytest.mark.parametrize(
    ("sample", "said", "culprit"),
    [
        (SAMPLE, "*within the bands*To compare by value*", "blocks.0.mlp.2"),
        (SECOND, "*matches its baseline*", "blocks.0"),
    ],
    ids=["version 1", "version 2"],
)
def test_a_stored_baseline_of_each_version_gates(pytester, monkeypatch, sample, said, culprit):
    project = Project(pytester, monkeypatch)
    (project.path / "test_it.py").unlink()
    shutil.copytree(
        ROOT / "examples/gated",
        project.path,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    shutil.copy(sample, project.baseline)
    project.gate().assert_outcomes(passed=1)
    assert fnmatch(project.report()[0]["gate"]["message"], said)
    project.update()
    assert read_baseline(project.baseline).has_values
    shutil.copy(sample, project.baseline)
    source = project.path / "language_model.py"
    source.write_text(source.read_text().replace("x + self.mlp", "self.mlp"))
    project.gate()
    assert project.findings() == [("drift", culprit)]


def test_a_version_2_baseline_is_written_back_byte_for_byte(tmp_path):
    write_baseline(tmp_path / "b.json", json.loads(SECOND_TEXT)["test"], read_baseline(SECOND))
    assert (tmp_path / "b.json").read_text() == SECOND_TEXT


def test_a_version_1_baseline_is_read_and_written_back_as_it_was(tmp_path):
    profile = read_baseline(SAMPLE)
    assert [layer.name for layer in profile.layers[:2]] == ["tokens", "blocks.0.norm1"]
    write_baseline(tmp_path / "copy.json", json.loads(TEXT)["test"], profile)
    assert Comparison(profile, read_baseline(tmp_path / "copy.json")).repeats()
    lines = (tmp_path / "copy.json").read_text().splitlines()
    assert sum('{"layer": ' in line for line in lines) == len(profile.layers)
    assert not re.search(r"[1-9]\d{5}", "".join(lines))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "b.json").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert Comparison(read_baseline(SAMPLE), read_baseline(tmp_path / "b.json")).repeats()


DAMAGE = {
    "empty": ("", "not valid JSON"),
    "cut short": (TEXT[:900], r"line \d+ is not valid JSON"),
    "a list": ("[]", "type dict"),
    "no keys": ("{}", "lacks the key 'version'"),
    "no layers": (json.dumps(json.loads(TEXT) | {"layers": []}), "no layer"),
    "newer": (TEXT.replace('"version": 1', '"version": 3'), "Upgrade"),
    "nan": (re.sub(r'"loss": \[[^,]*', '"loss": [NaN', TEXT), "not a number"),
    "negative": (re.sub(r'("loss": \[[^,]*, )', r"\1-", TEXT), "not a number"),
    "misspelt": (TEXT.replace('"grad"', '"gard"'), "not a measure"),
    "repeated key": (TEXT.replace('"steps"', '"seed"'), "'seed' appears twice"),
    "repeated layer": (TEXT.replace('"head"', '"norm"'), "'norm' appears twice"),
    "short sketch": (re.sub(r'("output": "[\d.]+ )....', r"\1", SECOND_TEXT), "not a sketch"),
    "misspelt value": (SECOND_TEXT.replace('"gradient"', '"gardient"'), "not a value"),
    "nested": ("[" * 100_000, "damaged"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_clear_error(tmp_path, damage):
    text, said = DAMAGE[damage]
    (tmp_path / "b.json").write_text(text)
    with pytest.raises(ModelHealthError, match=f"b.json.*{said}"):
        read_baseline(tmp_path / "b.json")


@given(st.data())
def test_any_changed_value_is_refused_or_judged_without_a_crash(tmp_path_factory, data):
    document = json.loads(TEXT)
    holder, key = document, data.draw(st.sampled_from([*document, *["layers"] * 20]))
    while holder[key] and isinstance(holder[key], dict | list) and data.draw(st.integers(0, 5)):
        holder = holder[key]
        key = data.draw(
            st.sampled_from(list(holder) if type(holder) is dict else range(len(holder)))
        )
    holder[key] = data.draw(st.sampled_from([None, "x", [], {}, -1, 0, 1e99, 1e300, True, [[]]]))
    path = tmp_path_factory.getbasetemp() / "changed.json"
    path.write_text(json.dumps(document))
    try:
        changed = read_baseline(path)
    except ModelHealthError as error:
        assert "changed.json" in str(error)
    else:
        assert all(cause.rows for cause in judge(Comparison(changed, read_baseline(SAMPLE))).causes)


def test_alignment_makes_a_bounded_number_of_comparisons_for_each_layer():
    comparisons = []

    def cost(old, new):
        comparisons.append(None)
        return 0.0 if sum(old) == sum(new) else None

    old, new = [1, 4, 4, 4, 7] * 1000, [1, 12, 7] * 1000
    groups = InOrder(int, cost).align(old, new)
    assert groups == [([1], [1]), ([4, 4, 4], [12]), ([7], [7])] * 1000
    assert len(comparisons) < 20 * len(old)


def test_diff_compares_dumps_and_baselines(pytester, monkeypatch, capsys):
    project = Project(pytester, monkeypatch)

    def dump(name, *arguments):
        project.run(f"--modelhealth-dump={name}", *arguments)
        return str(next((project.path / name).iterdir()))

    def diff(*arguments):
        capsys.readouterr()
        return main(["diff", *arguments]), "".join(capsys.readouterr())

    before, other_seed = dump("a", "--modelhealth-update"), dump("b", "--modelhealth-seed=50")
    short, old = dump("c", "--modelhealth-steps=2"), project.path / "old.json"
    old.write_bytes(project.baseline.read_bytes())
    project.edit("residual")
    after = dump("d", "--modelhealth-update")
    for pair in [(before, before), (before, other_seed), (old, before), (old, other_seed)]:
        assert diff(*map(str, pair))[0] == 0
    for pair in [(before, after), (old, after), (old, project.baseline)]:
        status, output = diff(*map(str, pair))
        assert status == 1 and "drift in blocks.1" in output
    assert diff(before, after, "--tolerance=100")[0] == 0
    for wrong, said in [
        (short, "not comparable"),
        ("absent", "does not exist"),
        ("nets.py", "JSON"),
    ]:
        status, output = diff(before, wrong)
        assert status == 2 and said in output
