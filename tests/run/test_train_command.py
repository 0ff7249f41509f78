"""Each process that imports torch costs seconds, so a test here checks several things at once."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from torch import nn

from pytest_modelhealth import Allow, DumpAnalyzer, ModelHealthError, examine
from pytest_modelhealth.cli import main

SCRIPT = """
import sys
import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam((model[0] if "--forget" in sys.argv else model).parameters())

def step():
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.randn(32, 8)), torch.randint(4, (32,))).backward()
    optimizer.step()
"""
# One that leaves the command's process group and ignores polite requests.
STRAGGLER = """
import signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
other = subprocess.Popen(["sleep", "600"], start_new_session=True)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
with open("pid", "w") as file:
    file.write(str(other.pid))
"""
needs_proc = pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def script(*parts):
    Path("train.py").write_text("\n".join(map(textwrap.dedent, parts)))
    return [sys.executable, "train.py"]


def straggler_is_alive():
    status = Path("/proc", Path("pid").read_text(), "stat")
    return status.exists() and status.read_text().split()[2] != "Z"


def test_a_bare_environment_is_recorded_seeded_and_stopped_cleanly(folder, monkeypatch):
    (folder / "own").mkdir()
    (folder / "own/sitecustomize.py").write_text(
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['pytest', 'pluggy', 'yaml', 'hypothesis']))\n"
        "WAS_RUN = True"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder / "own"))
    ending = """
        import sitecustomize
        assert sitecustomize.WAS_RUN
        try:
            while True:
                step()
        finally:
            print(torch.initial_seed(), file=open("seed", "w"))
    """
    health = examine(
        train=[*script(SCRIPT, ending), "--forget"],
        steps=2,
        seed=7,
        keep=re.compile("^2$"),
        allow=Allow("not-updated", nn.Linear, reason="a fixed head"),
    )
    health.assert_healthy()
    assert "a fixed head" in health.notes[0].message
    assert Path("seed").read_text() == "7\n"
    assert [one.value().shape for one in health.dump.select_tensors("2.bias:grad")] == [(4,)] * 2


def test_the_run_command_prints_the_layers_and_the_findings(capsys):
    command = script(SCRIPT, "step(), step()")
    assert main(["run", "--dump", "kept", "--steps", "5", "--", *command, "--forget"]) == 1
    output = capsys.readouterr().out
    assert re.search(r"layer +grad_norm +update_ratio", output)
    assert "not-updated in 2" in output
    assert "the program ended before 5" in output
    assert DumpAnalyzer("kept").get_iterations() == [0, 1]
    assert main(["check", "kept"]) == 1


@needs_proc
def test_a_crash_shows_the_end_of_the_output_and_leaves_no_process():
    ending = "step(); print('noise\\n' * 500, 'last words'); model(torch.ones(2, 3))"
    with pytest.raises(ModelHealthError, match=r"exit status 1.* raised RuntimeError") as raised:
        examine(train=script(STRAGGLER, SCRIPT, ending))
    text = str(raised.value)
    assert "last words" in text
    assert len(text.splitlines()) < 45
    assert "pytest_modelhealth" not in text
    assert not straggler_is_alive()


@needs_proc
def test_a_hang_is_ended_with_all_of_its_processes(monkeypatch):
    monkeypatch.setenv("MODELHEALTH_TIMEOUT", "2")
    with pytest.raises(ModelHealthError, match=r"(?s)for 2 s.*MODELHEALTH_TIMEOUT.*loading data"):
        examine(train=script(STRAGGLER, "print('loading data'); other.wait()"))
    assert not straggler_is_alive()


def test_an_endless_program_that_never_steps_says_so():
    script(SCRIPT, "print('training')\nwhile True: model(torch.ones(1, 8)).sum().backward()")
    with pytest.raises(ModelHealthError, match=r"(?s)never optimizer\.step.*training"):
        examine(train="python train.py")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([sys.executable, "-c", "print('hello')"], r"(?s)no Python in it imported torch.*hello"),
        ([sys.executable, "missing.py"], r"(?s)exit status 2.*missing\.py"),
        (["no-such-program"], "Cannot start 'no-such-program'"),
        ([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"], "killed by SIGKILL"),
        ([], "not valid"),
        (" ", "not valid"),
        (["python", None], "not valid"),
    ],
)
def test_a_command_that_cannot_train_is_one_clear_error(command, message):
    with pytest.raises(ModelHealthError, match=message):
        examine(train=command)


def test_an_option_that_the_child_refuses_is_shown_alone():
    with pytest.raises(ModelHealthError, match=r"^keep='22' matches no layer\.[^\n]*$"):
        examine(train=script(SCRIPT, "step()"), keep="22")


@needs_proc
def test_terminating_the_run_command_ends_the_program_too():
    command = script(STRAGGLER, "import os; os.kill(os.getppid(), signal.SIGTERM); other.wait()")
    runner = [sys.executable, "-m", "pytest_modelhealth.cli", "run", "--"]
    assert subprocess.run([*runner, *command], timeout=100).returncode == 143
    assert not straggler_is_alive()


def test_bad_usage_exits_with_2(capsys, monkeypatch):
    assert main(["run"]) == 2
    assert "no command" in capsys.readouterr().err
    monkeypatch.setitem(os.environ, "MODELHEALTH_TIMEOUT", "soon")
    assert main(["run", "--", "python", "train.py"]) == 2
    assert "give seconds" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")
def test_nothing_follows_our_stop_in_a_shell_or_a_wrapper():
    script(SCRIPT, "log = open('log', 'a'); log.write('flushed')\nwhile True: step()")
    Path("wrapper.py").write_text(
        "import subprocess\n"
        "try: subprocess.run('python train.py && touch and || touch or; touch then', shell=True)\n"
        "finally: open('finally', 'w')"
    )
    health = examine(
        train="trap 'touch trap' EXIT TERM; touch prepared; python wrapper.py; touch z"
    )
    assert sorted(os.listdir()) == ["log", "prepared", "train.py", "wrapper.py"]
    assert Path("log").read_text() == "flushed"
    assert "was not run" in health.skipped["later-trainings"]


@pytest.mark.parametrize(("first", "second"), [("", "--forget"), ("--forget", "")])
def test_each_training_of_a_command_is_judged(first, second, capsys):
    script(SCRIPT, "for _ in range(int(sys.argv[1])): step()")
    command = f"python train.py 2 {first} && python train.py 100 {second}"
    assert main(["run", "--dump", "kept", "--", "sh", "-c", command]) == 1
    assert "not-updated in 2" in capsys.readouterr().out
    assert DumpAnalyzer("kept").get_iterations() == ([0, 1] if first else [0, 1, 2])
