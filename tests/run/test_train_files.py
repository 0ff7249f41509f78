"""`train=` loses no file, and leaves nothing behind however it ends."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pytest_modelhealth import DumpAnalyzer, ModelHealthError, examine, record
from pytest_modelhealth.run.sandbox import journal
from pytest_modelhealth.run.sandbox.lifetime import Sandbox
from pytest_modelhealth.run.sandbox.processes import is_alive
from pytest_modelhealth.run.timeout import wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs seccomp")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and links")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in "project/out/old", "project/out/empty", "elsewhere", "temporary":
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    for name in "last.pt", "best.pt", "out/a.npy", "out/old/b.pt", "../elsewhere/c.pt":
        Path(name).write_text(f"the real {name}")
    Path("linked.pt").symlink_to("../elsewhere/c.pt")
    Path("latest").symlink_to("out/old")
    os.link("best.pt", "twin.pt")
    return tmp_path


def state(folder):
    return {
        path: os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in folder.rglob("*")
    }


def train(steps=100):
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.randn(16, 8)), torch.arange(16) % 4).backward()
        optimizer.step()


def save_safetensors():
    pytest.importorskip("safetensors.torch").save_file({"w": torch.ones(2)}, "last.pt")


def save_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizers.Tokenizer(tokenizers.models.BPE()).save("last.pt")


def save_h5():
    pytest.importorskip("h5py").File("last.pt", mode="w").close()


def rename_and_overwrite():
    os.rename("last.pt", "moved.pt")
    Path("moved.pt").write_text("new")
    os.remove("moved.pt")


def update():
    with open("last.pt", "r+b") as file:
        file.write(b"new")


def shell(line):
    return pytest.param(lambda: subprocess.run(line, shell=True, check=True), marks=linux_only)


@pytest.mark.parametrize(
    "harm",
    [
        lambda: torch.save(torch.ones(2), "last.pt"),
        lambda: torch.save(torch.ones(2), "linked.pt"),
        lambda: torch.save(torch.ones(2), "latest/b.pt"),
        lambda: torch.save(torch.ones(2), "twin.pt"),
        lambda: np.save("out/a", np.ones(2)),
        lambda: shutil.rmtree("out"),
        lambda: shutil.move("out", "out.old"),
        lambda: shutil.copy("best.pt", "last.pt"),
        lambda: os.replace("last.pt", "best.pt"),
        lambda: os.truncate("last.pt", 0),
        lambda: (os.remove("latest"), os.symlink("out", "latest")),
        save_safetensors,
        save_tokenizer,
        save_h5,
        rename_and_overwrite,
        update,
        shell("echo new > last.pt; cp last.pt best.pt; sed -i s/real/new/ out/a.npy"),
        shell("cd out && rm -r old empty ../latest && mv a.npy ../last.pt"),
        shell("mkdir attic; mv out attic; truncate -s 1 linked.pt"),
        pytest.param(lambda: os.system("rm -r out"), marks=linux_only),
    ],
)
def test_what_the_code_does_to_files_is_undone(project, harm):
    before = state(project)
    with Sandbox(Path.cwd(), None) as sandbox, sandbox.this_process():
        harm()
        assert any(state(project).get(path) != content for path, content in before.items())
    assert state(project) == before
    assert sandbox.changes.restored and not sandbox.changes.created


def test_the_notes_name_what_was_put_back_and_what_is_new():
    def main():
        with tempfile.TemporaryDirectory() as folder:
            torch.save(1, f"{folder}/draft.pt")
            shutil.move(f"{folder}/draft.pt", "last.pt")
        torch.save(1, "step-0.pt")
        train()

    notes = {note.kind: note.message for note in examine(train=main).notes}
    assert notes["restored-files"] == "put back last.pt, which the run had changed"
    assert notes["new-files"] == "the run left step-0.pt, which a later one may resume from"


def test_an_error_says_what_was_put_back():
    with pytest.raises(ModelHealthError, match=r"(?s)No optimizer step.*put back last\.pt"):
        examine(train=lambda: os.remove("last.pt"))


def test_appends_caches_databases_and_the_changes_of_others_stay(monkeypatch):
    monkeypatch.setenv("HF_HOME", os.path.abspath("out/old"))
    database = sqlite3.connect("runs.db", isolation_level=None)
    database.execute("create table runs (name)")
    editing = [sys.executable, "-c", "input(); open('best.pt', 'w').write('edited')"]
    editor = subprocess.Popen(editing, stdin=subprocess.PIPE)
    adding = (
        "import sqlite3; sqlite3.connect('runs.db').executescript('insert into runs values (1)')"
    )
    with Sandbox(Path.cwd(), None) as sandbox, sandbox.this_process():
        editor.communicate(b"\n")
        subprocess.run([sys.executable, "-c", adding], check=True)
        Path("out/old/b.pt").write_text("fresh")
        with open("last.pt", "a") as log:
            log.write(" and more")
    texts = [Path(name).read_text() for name in ("best.pt", "out/old/b.pt", "last.pt")]
    assert texts == ["edited", "fresh", "the real last.pt and more"]
    assert database.execute("select * from runs").fetchall() == [(1,)]
    database.close()


def test_a_large_file_that_is_opened_for_update_is_not_copied_but_named(monkeypatch):
    monkeypatch.setattr(journal, "_LARGEST_UPDATED", 4)
    os.utime("last.pt", (0, 0))
    with Sandbox(Path.cwd(), None) as sandbox, sandbox.this_process():
        np.memmap("best.pt", mode="r+").sum()
        update()
        assert not list(sandbox.scratch.rglob("content"))
    assert [path.name for path in sandbox.changes.too_large] == ["last.pt"]


@posix_only
def test_runs_side_by_side_put_back_the_original_not_each_others():
    first, second = Sandbox(Path.cwd(), None), Sandbox(Path.cwd(), None)
    with second:
        with first:
            for sandbox in first, second:
                with sandbox.this_process():
                    Path("last.pt").write_text(sandbox.scratch.name)
        with second.this_process():
            Path("last.pt").write_text("again")
    assert Path("last.pt").read_text() == "the real last.pt"


def test_a_run_in_another_thread_is_guarded_too():
    def main():
        os.remove("last.pt")
        train()

    thread = threading.Thread(target=examine, kwargs={"train": main})
    thread.start()
    thread.join()
    assert Path("last.pt").exists()


@linux_only
def test_a_command_that_is_killed_loses_nothing_and_leaves_no_litter(project, monkeypatch):
    monkeypatch.setenv("TMPDIR", tempfile.tempdir)
    before = state(project)
    killed = (
        "import os, tempfile; tempfile.mkdtemp(); open('last.pt', 'w'); os.kill(os.getpid(), 9)"
    )
    with pytest.raises(ModelHealthError, match=r"put back .*last\.pt"):
        examine(train=f'rm -r out; python -c "{killed}"')
    assert state(project) == before


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGKILL"])
def test_a_signal_to_the_launcher_leaves_no_process_no_loss_and_no_litter(project, name):
    launcher = """
        import signal, subprocess, time
        from pathlib import Path
        from pytest_modelhealth.run.sandbox.lifetime import Sandbox
        from pytest_modelhealth.run.sandbox.processes import note_group

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with Sandbox(Path.cwd(), None) as sandbox, sandbox.this_process():
            Path("last.pt").write_text("half")
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            note_group(sandbox.scratch, child.pid)
            print(child.pid, flush=True)
            time.sleep(600)
    """
    before, number = state(project), getattr(signal, name)
    command = [sys.executable, "-c", textwrap.dedent(launcher)]
    environment = os.environ | {"TMPDIR": tempfile.tempdir}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        child = int(process.stdout.readline())
        process.send_signal(number)
    assert process.returncode == -number
    assert wait_until(lambda: not os.listdir(tempfile.tempdir), 60 * (name == "SIGKILL"))
    assert state(project) == before
    assert not is_alive(child)


def test_the_dump_of_a_loop_that_raised_is_partial_and_can_still_be_judged():
    with pytest.raises(OSError), record(to="dump") as run:
        train(2)
        raise OSError("the data is gone")
    assert run.dump.partial == DumpAnalyzer("dump").partial is not None
    assert "unrecorded-steps" in run.health.skipped


def test_a_process_that_outlives_the_run_may_still_remove_its_files(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    kept = journal.Journal.create(scratch, tmp_path, None)
    shutil.rmtree(scratch)
    kept.before_remove(str(tmp_path / "socket"))
    assert not scratch.exists()
