"""Real repositories. The base always runs in a process of its own, so each test covers much."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import venv

import pytest

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.records import Node
from pytest_modelhealth.run.against.checkout import Checkout, scratch_folder
from pytest_modelhealth.run.against.git import Base, changed_files
from pytest_modelhealth.run.against.lines import TouchedLines
from pytest_modelhealth.run.sandbox.processes import is_alive
from tests.support.project import section

NETS = """\
import torch
from torch import nn


def squash(x):
    return torch.tanh(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        update = squash(self.linear(self.norm(x)))
        return x + update


def net():
    return nn.Sequential(nn.Linear(8, 16), Block(), Block(), nn.Linear(16, 4))


def small(width=4):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 2))
"""
HEADER = """\
import os
import pytest
from nets import *
from pytest_modelhealth import model_health, synthetic

pytestmark = model_health(inputs=synthetic.normal(32, 8), steps=2)
"""
NET = "@model_health(model=net)\ndef test_net(): ...\n"
RAN_BASE = "modelhealth: running the tests of"


class Repository:
    def __init__(self, path):
        self.path = path
        path.mkdir(exist_ok=True)
        self.git("init", "-qb", "main")

    def git(self, *arguments):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
        command = ["git", *identity, "-c", "protocol.file.allow=always", *arguments]
        return subprocess.check_output(command, cwd=self.path, text=True)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def edit(self, name, old, new):
        text = (self.path / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def commit(self, message="Change"):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)

    def branch(self):
        self.commit("Start")
        self.git("checkout", "-qb", "topic")

    def files(self):
        paths = (one for one in self.path.rglob("*") if ".pytest_cache" not in one.parts)
        return {one: one.read_bytes() for one in paths if one.is_file()}


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    return folder


@pytest.fixture
def repo(pytester, monkeypatch, temporary):
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "CI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    repository = Repository(pytester.path / "project")
    repository.write("nets.py", NETS)
    repository.write("test_it.py", HEADER + NET)
    monkeypatch.chdir(repository.path)
    return repository


@pytest.fixture
def gate(pytester):
    def run(*arguments, runner=pytester.runpytest):
        reports = [f"--modelhealth-report={pytester.path / one}" for one in ("r.json", "r.md")]
        result = runner("--modelhealth-against=main", *reports, *arguments)
        tests = json.loads((pytester.path / "r.json").read_text())["tests"]
        result.tests = {test["nodeid"]: test for test in tests}
        result.statuses = {test["nodeid"]: test["gate"]["status"] for test in tests}
        result.markdown = (pytester.path / "r.md").read_text()
        return result

    return run


def test_a_pull_request_is_passed_blocked_and_accepted_from_one_run_of_the_base(
    repo, gate, temporary
):
    repo.write("__modelhealth__/left.json", "a committed baseline is not read")
    repo.branch()
    repo.git("checkout", "-q", "main")
    repo.edit("nets.py", "tanh(x)", "relu(x)")
    repo.commit("Move on after the merge base\n\nModelhealth-Accept: *")
    repo.git("checkout", "-q", "topic")
    before = repo.files()
    result = gate()
    assert result.ret == pytest.ExitCode.OK and RAN_BASE in result.stdout.str()
    assert section(result, "modelhealth summary")[0].startswith("test_it.py::test_net   unchanged")
    assert repo.files() == before and not list(temporary.glob("modelhealth*"))

    repo.edit("nets.py", "return x + update", "return update")
    result = gate()
    result.assert_outcomes(failed=1)
    assert RAN_BASE not in result.stdout.str()
    (finding,) = result.tests["test_it.py::test_net"]["findings"]
    assert (finding["location"], finding["source"]) == ("nets.py:16", "return update")
    trailer = "Modelhealth-Accept: test_it.py::test_net"
    for text in (result.stdout.str(), result.markdown):
        assert trailer in text and "changed from" in text and "--modelhealth-update" not in text

    repo.commit(f"Drop the residual\n\n{trailer}")
    result = gate()
    result.assert_outcomes(passed=1)
    assert "Accepted: drift in" in result.markdown
    assert result.tests["test_it.py::test_net"]["gate"]["changes"]

    repo.edit("nets.py", "return update", "return update.detach()")
    kinds = {one["kind"] for one in gate().tests["test_it.py::test_net"]["findings"]}
    assert kinds == {"no-gradient"}


def test_only_a_test_that_is_really_new_passes_as_new(repo, gate):
    tests = """
@model_health(model=lambda: small(int(open("width.txt").read())))
def test_broken(): ...
@pytest.mark.skipif(not os.path.exists("width.txt"), reason="no data")
@model_health(model=small)
def test_skipped(): ...
"""
    repo.write("test_more.py", HEADER + tests)
    repo.write("conftest.py", "def pytest_collection_modifyitems(items): items.clear()")
    repo.branch()
    repo.write("conftest.py", "")
    (repo.path / "test_it.py").unlink()
    added = "@model_health(model=lambda: small(5))\ndef test_added(): ...\n"
    repo.write("test_moved.py", HEADER + NET.replace("test_net", "test_renamed") + added)
    repo.edit("nets.py", "return x + update", "return update")
    repo.write("width.txt", "6")
    repo.commit()
    result = gate()
    assert {name: (x["outcome"], x["gate"]["status"]) for name, x in result.tests.items()} == {
        "test_more.py::test_broken": ("failed", "not compared"),
        "test_more.py::test_skipped": ("passed", "not compared"),
        "test_moved.py::test_added": ("passed", "new"),
        "test_moved.py::test_renamed": ("failed", "failed"),
    }
    assert "width.txt" in result.tests["test_more.py::test_broken"]["error"]
    assert "gone now: `test_it.py::test_net`" in result.markdown
    repo.commit("Mend it\n\nModelhealth-Accept: test_more.py::test_broken")
    gate("-k", "broken").assert_outcomes(passed=1)


def test_workers_share_one_run_of_the_base_with_the_projects_own_options(repo, gate, pytester):
    conftest = f"""
        import pytest
        from nets import small

        def pytest_addoption(parser):
            parser.addoption("--width", type=int, default=4)

        def pytest_sessionstart(session):
            with open({str(pytester.path / "starts")!r}, "a") as log:
                print(session.config.rootpath, file=log)

        @pytest.fixture
        def modelhealth_model(request):
            return lambda: small(request.config.getoption("width"))
    """
    repo.write("conftest.py", conftest)
    repo.write("pytest.ini", "[pytest]\naddopts = -n2\nmodelhealth_against = main")
    repo.write("test_it.py", HEADER + "def test_a(): ...\ndef test_b(): ...")
    repo.branch()
    result = gate("--width=7", "-pno:cacheprovider", runner=pytester.runpytest_subprocess)
    assert list(result.statuses.values()) == ["passed", "passed"]
    starts = (pytester.path / "starts").read_text().splitlines()
    assert len([one for one in starts if one != str(repo.path)]) == 1


def test_a_training_command_of_the_base_imports_the_base(repo, gate, monkeypatch):
    script = """
        import torch
        from nets import net

        model = net()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            (model(torch.randn(32, 8)) - torch.randn(32, 4)).square().mean().backward()
            optimizer.step()
    """
    repo.write("lab/scripts/train.py", script)
    repo.write("lab/src/nets.py", NETS)
    test = "import pytest\n@pytest.mark.model_health(train='scripts/train.py')\ndef test_it(): ..."
    repo.write("lab/test_train.py", test)
    repo.branch()
    repo.edit("lab/src/nets.py", "Block(), Block()", "Block()")
    monkeypatch.chdir(repo.path / "lab")
    monkeypatch.setenv("PYTHONPATH", str(repo.path / "lab/src"), prepend=os.pathsep)
    assert gate().tests["test_train.py::test_it"]["findings"][0]["kind"] == "structure"


@pytest.mark.skipif(sys.platform == "win32", reason="it needs SIGKILL")
def test_nothing_outlives_a_kill(repo, temporary, pytester):
    started = pytester.path / "started"
    waiting = (
        f"import os, time\nopen({str(started)!r}, 'w').write(str(os.getpid()))\ntime.sleep(99)"
    )
    repo.write("conftest.py", waiting)
    repo.write("test_it.py", "import pytest\n@pytest.mark.model_health\ndef test_it(): ...")
    repo.branch()
    repo.write("conftest.py", "")

    def wait_for(condition):
        assert any(condition() or time.sleep(0.1) for _ in range(900))

    command = [sys.executable, "-m", "pytest", "--modelhealth-against=main"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_for(lambda: started.exists() and started.read_text())
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(temporary.iterdir()))
    assert not is_alive(int(started.read_text()))


def test_what_git_cannot_give_is_a_usage_error_with_the_fix(repo, pytester, monkeypatch):
    def refusal(*arguments):
        result = pytester.runpytest(*arguments)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        return result.stderr.str()

    repo.branch()
    repo.commit()
    flag = "--modelhealth-against=main"
    assert "git fetch" in refusal("--modelhealth-against=origin/main")
    assert "no commit '--all'" in refusal("--modelhealth-against=--all")
    assert "no commit 'nope'" in refusal("--modelhealth", "-omodelhealth_against=nope")
    pytester.runpytest("-omodelhealth_against=nope").assert_outcomes(passed=1)
    assert "commit message" in refusal(flag, "--modelhealth-update")
    repo.git("clone", "-q", "--depth=1", repo.path.as_uri(), "../shallow")
    repo.git("checkout", "-q", "--orphan", "alone")
    repo.commit("Alone")
    assert "shares no history" in refusal(flag)
    monkeypatch.chdir(pytester.path / "shallow")
    assert "fetch-depth: 0" in refusal(flag)
    monkeypatch.chdir(pytester.mkdir("plain"))
    assert "no git working tree" in refusal(flag)
    monkeypatch.setenv("PATH", "")
    assert "Cannot run git" in refusal(flag)


def test_trailers_come_from_every_commit_that_the_ref_lacks(repo):
    repo.branch()
    repo.git("checkout", "-q", "main")
    repo.commit("Old\n\nModelhealth-Accept: old.py::*")
    repo.git("checkout", "-qb", "side", "topic")
    repo.commit("Side\n\n    modelhealth-accept: a.py::test_a[x-1]\r\n\nMore text")
    repo.git("checkout", "-q", "topic")
    repo.git("merge", "-q", "--no-ff", "side", "-m", "Merge\n\nModelhealth-Accept: b.py::test_b")
    repo.git(
        "merge", "-q", "main", "-m", "Merge\n\nModelhealth-Accept: c/*::test_?\nModelhealth-Accept:"
    )
    accepts = Base.of("main", repo.path).accepts
    assert all(map(accepts, ["a.py::test_a[x-1]", "b.py::test_b[2]", "c/d/e.py::test_f"]))
    others = [
        "old.py::test_a",
        "a.py::test_ax",
        "a.py::test_a[x-2]",
        "b.py::test_bc",
        "axpy::test_a",
    ]
    assert not any(map(accepts, others))


def at_base(repo, code):
    with scratch_folder() as scratch:
        checkout = Checkout(Base.of("main", repo.path), scratch, lambda path: False)
        return checkout.python(["-c", textwrap.dedent(code)], repo.path).strip()


PYPROJECT = """
    [project]
    name = "lab"
    version = "1"
    [tool.setuptools]
"""


@pytest.mark.parametrize(
    ("folder", "layout", "flags"),
    [
        ("src/lab", "", ["-e"]),  # a path in a .pth file
        ("code", 'packages = ["lab"]\n    package-dir = {lab = "code"}', ["-e"]),  # a finder
        ("src/lab", "", ["--config-settings=editable_mode=strict", "-e"]),  # a tree of links
        ("src/lab", "", []),  # a copy
    ],
)
def test_the_base_imports_its_own_sources_however_they_are_installed(
    repo, monkeypatch, folder, layout, flags
):
    repo.write(".gitignore", ".venv\nbuild\n*.egg-info")
    repo.write("part/pyproject.toml", f"{PYPROJECT}    {layout}\n")
    repo.write(f"part/{folder}/__init__.py", "")
    repo.write(f"part/{folder}/model.py", "SIDE = 'base'")
    repo.branch()
    repo.write(f"part/{folder}/model.py", "SIDE = 'head'")
    repo.write(f"part/{folder}/added.py", "")
    venv.create(prefix := repo.path / ".venv")
    site = next(prefix.rglob("site-packages"))
    install = [
        "pip",
        "install",
        "-q",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        f"--prefix={prefix}",
    ]
    subprocess.run([sys.executable, "-m", *install, *flags, "./part"], check=True)
    python = prefix / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    code = "import lab.model, lab.added; print(lab.model.SIDE)"
    assert subprocess.check_output([python, "-c", code], text=True).strip() == "head"
    monkeypatch.setattr("sys.executable", str(python))
    monkeypatch.setattr("sys.prefix", str(prefix))
    monkeypatch.syspath_prepend(site)
    output = at_base(repo, "import lab.model; print(lab.model.SIDE, flush=True); import lab.added")
    assert output.startswith("base") and output.endswith("No module named 'lab.added'")


def test_the_base_has_its_submodules_and_what_git_lacks(repo, pytester):
    library = Repository(pytester.path / "library")
    library.write("part.py", "SIDE = 'base'")
    library.commit()
    repo.git("submodule", "-q", "add", str(library.path), "vendor")
    repo.write(".gitignore", "data/\n_version.py\nlarge.bin")
    repo.branch()
    repo.write("vendor/part.py", "SIDE = 'head'")
    for name in (
        "data/rows.csv",
        "_version.py",
        "untracked.txt",
        "added.py",
        "large.bin",
        "../near",
    ):
        repo.write(name, "1")
    os.truncate(repo.path / "large.bin", 2**26)
    code = """
        import os, subprocess, _version, vendor.part
        print(vendor.part.SIDE, open("data/rows.csv").read(), open("untracked.txt").read())
        print(os.path.exists("added.py"), os.path.islink("large.bin"))
        print(open("../near").read(), flush=True)
        open("data/rows.csv", "w").close()
        subprocess.run(["git", "log", "-1", "--format=%s"])
    """
    assert at_base(repo, code).split() == ["base", "1", "1", "False", "True", "1", "Start"]
    assert (repo.path / "data/rows.csv").read_text() == "1"


def test_the_cache_follows_data_and_variables_that_the_sources_name(repo, monkeypatch, tmp_path):
    repo.write("settings.py", "import os\nWIDTH = os.environ.get('LAB_WIDTH')")
    repo.branch()

    def key():
        return Checkout(Base.of("main", repo.path), tmp_path, lambda path: False).fingerprint(
            "", []
        )

    keys = [key()]
    monkeypatch.setenv("UNNAMED", "1")
    repo.write("run.log", "output")
    repo.edit("nets.py", "tanh", "relu")
    assert key() == keys[0]
    monkeypatch.setenv("LAB_WIDTH", "8")
    keys.append(key())
    repo.write("rows.csv", "1")
    assert len({*keys, key()}) == 3


@pytest.mark.parametrize(
    ("layer", "old", "new", "line"),
    [
        ("1", "x + update", "x - update", 16),
        ("1.linear", "torch.tanh", "torch.relu", 6),  # a function that forward calls
        ("1.norm", "LayerNorm(16)", "LayerNorm(16, eps=0.1)", 12),
        ("1", "x + update", "x + update\n        # a comment", 1),
        ("1", "width=4", "width=5", 1),  # no code of that layer
        ("optimizer", "x + update", "x - update", 1),
    ],
)
def test_a_finding_moves_to_the_line_of_its_layer_that_the_diff_touches(
    repo, layer, old, new, line
):
    repo.branch()
    repo.edit("nets.py", old, new)
    base = Base.of("main", repo.path)
    nodes = {name: Node(name, definition="nets.py:14") for name in ("", "1")}
    lines = TouchedLines(base, repo.path, changed_files(base.top, base.commit))
    moved = lines.relocated(Finding("drift", layer, location="nets.py:1"), nodes)
    assert moved.location == f"nets.py:{line}"
