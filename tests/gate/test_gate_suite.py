import linecache
import re
import shutil

import pytest

from pytest_modelhealth.gate.folders import presence
from tests.support.gated import Project
from tests.support.paths import ROOT

TWO = "def test_kept(): ...\ndef test_gone(): ..."


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)


@pytest.fixture
def orphaned(project):
    project.write(TWO)
    project.update()
    project.write("def test_kept(): ...")
    return project


def test_an_orphan_is_listed_by_the_gate_and_removed_by_a_complete_update(orphaned):
    (orphaned.folder / "notes.json").write_text("{}")
    result = orphaned.gate()
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["Orphan baseline __modelhealth__/*test_gone*"])
    assert len(orphaned.baselines()) == 3
    orphaned.update().stdout.fnmatch_lines(["Removed the orphan baseline *test_gone*"])
    assert sorted(name[:17] for name in orphaned.baselines()) == ["notes.json", "test_it-test_kept"]


def test_no_partial_run_removes_a_baseline(orphaned):
    before = orphaned.baselines()
    partial = ["-k kept", "-m model_health", "-x", "--lf", "--co", "test_it.py::test_kept"]
    for arguments in [*partial, "test_it.py", "--ignore test_it.py"]:
        orphaned.update(*arguments.split())
        assert orphaned.baselines() == before, arguments
    for other in ("1 / 0", "pytest.importorskip('absent')", "def test_gone(): pytest.skip()"):
        orphaned.write(other, "test_other")
        orphaned.update("--continue-on-collection-errors")
        assert orphaned.baselines() == before, other


def test_a_failing_or_uncollected_test_keeps_its_baseline_and_a_deleted_file_does_not(project):
    project.write("def test_more(): ...", "test_other")
    project.update()
    before = project.baselines()
    project.write("def test_net(): assert False")
    project.pytester.makeconftest("collect_ignore = ['test_other.py']")
    project.update()
    assert project.baselines() == before
    (project.path / "test_other.py").unlink()
    project.update()
    assert "test_net" in project.baseline.name


LITERAL = "@pytest.mark.parametrize('a, b', [(1, 'x'), (16, 'y')])\ndef test_a(a, b): ..."


@pytest.mark.parametrize(
    "source, test, expected",
    [
        ("if FAST:\n  def test_a(): ...", "test_a", "written"),
        ("def test_a_too(): ...  # test_a", "test_a", "gone"),
        ("class TestB:\n  def test_a(self): ...", "test_a", "gone"),
        ("class TestB(unittest.TestCase): ...", "TestB::test_a", "gone"),
        ("class TestB(Shared): ...", "TestB::test_a", "unwritten"),
        ("from shared import *", "test_a", "unwritten"),
        ("for n in SIZES: globals()[f'test_{n}'] = make(n)", "test_1", "unwritten"),
        ("from shared import test_a", "test_a", "unknown"),
        ("def broken(:", "test_a", "unknown"),
        ("def test_a(device): ...", "test_a[cuda]", "unknown"),
        ("@pytest.mark.parametrize('a', SIZES)\ndef test_a(a): ...", "test_a[1]", "unknown"),
        ("@pytest.mark.parametrize('a', [(1, 2)])\ndef test_a(a): ...", "test_a[a0]", "unknown"),
        (LITERAL, "test_a[16-y]", "written"),
        (LITERAL, "test_a[cuda-1-x]", "written"),
        (LITERAL, "test_a[6-y]", "gone"),
        (LITERAL, "test_a", "gone"),
    ],
)
def test_only_its_file_can_show_that_a_test_is_gone(tmp_path, source, test, expected):
    (tmp_path / "test_it.py").write_text(source)
    assert presence(tmp_path, f"test_it.py::{test}") == expected


def test_a_test_that_the_environment_leaves_out_keeps_its_baseline(project, monkeypatch):
    project.write(
        """
        import os

        @pytest.mark.parametrize("size", os.environ.get("SIZES", "small").split())
        def test_sizes(size): ...

        def test_slow(): ...
        """
    )
    monkeypatch.setenv("SIZES", "small large")
    project.update()
    before = project.baselines()
    monkeypatch.delenv("SIZES")
    project.pytester.makeconftest("def pytest_collection_modifyitems(items): del items[-1]")
    project.update().stdout.fnmatch_lines(["Unused baseline *test_sizes*", "Unused *test_slow*"])
    assert project.baselines() == before and len(before) == 3


@pytest.mark.parametrize("left_behind", ["def test_kept(): ...", "from nets import *"])
def test_a_test_that_moves_to_another_folder_stays_gated(project, left_behind):
    project.pytester.makeini("[pytest]\npythonpath = .")
    project.write("def test_kept(): ...\ndef test_net(): ...", "old/test_old")
    project.update()
    project.write(left_behind, "old/test_old")
    project.write("def test_net(): ...", "new/test_new")
    project.update("old")
    result = project.gate("new/test_new.py")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*no baseline, and old/__modelhealth__/*test_net* has no test*"])
    project.update()
    assert project.gate().ret == pytest.ExitCode.OK


def test_a_computed_case_that_moves_to_another_folder_fails_the_session(project):
    cases = "@pytest.mark.parametrize('x', [*{!r}])\ndef test_net(x): ..."
    project.pytester.makeini("[pytest]\npythonpath = .")
    project.write(cases.format("ab"), "old/test_old")
    project.update()
    project.write(cases.format("a"), "old/test_old")
    project.write(cases.format("c"), "new/test_new")
    assert project.gate().ret == pytest.ExitCode.OK
    project.write(cases.format("b"), "new/test_new")
    assert project.gate().ret == pytest.ExitCode.TESTS_FAILED


def test_baselines_do_not_depend_on_the_root_folder_and_odd_ids_get_their_own(project):
    project.write("@pytest.mark.parametrize('x', ['a/b', 'A/B'])\ndef test_net(x): ...")
    project.update()
    assert len({name.lower() for name in project.baselines()}) == 2
    project.gate(f"--rootdir={project.path.parent}").assert_outcomes(passed=2)


def test_two_workers_give_what_one_process_does(project):
    def everything(*arguments):
        shutil.rmtree(project.folder, ignore_errors=True)
        project.edit()
        project.write(TWO)
        project.update(*arguments)
        project.edit("residual")
        project.write("def test_kept(): ...\ndef test_new(): ...")
        reports = [f"report.{suffix}" for suffix in ("json", "md", "html")]
        result = project.gate(*arguments, *(f"--modelhealth-report={one}" for one in reports))
        result.assert_outcomes(failed=2)
        summary = re.search(r"= modelhealth summary =.*short test", result.stdout.str(), re.S)[0]
        assert "test_gone" in summary
        return project.baselines(), summary, [(project.path / one).read_text() for one in reports]

    assert everything("-n", "2") == everything()


def test_the_examples_committed_baseline_matches_and_blocks_a_lost_residual(pytester):
    shutil.copytree(ROOT / "examples/gated", pytester.path, dirs_exist_ok=True)
    pytester.runpytest("--modelhealth").stdout.fnmatch_lines(["*matches its baseline*"])
    model = pytester.path / "language_model.py"
    model.write_text(model.read_text().replace("return x + self.mlp", "return self.mlp"))
    linecache.checkcache()  # a new process would not know the old lines
    result = pytester.runpytest("--modelhealth")
    result.stdout.fnmatch_lines(["E*drift in blocks.0: *", "E*return self.mlp(self.norm2(x))"])
