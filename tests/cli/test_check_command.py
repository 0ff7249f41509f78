import subprocess
import sys

import pytest

from pytest_modelhealth.cli import main
from tests.support.dumps import build
from tests.support.project import run

# None in sys.modules makes an import fail, as on a machine without the package.
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; "
    "runpy.run_module('pytest_modelhealth.cli', run_name='__main__')"
)


def dump_of(pytester, options):
    live = run(pytester, f"@model_health({options})\ndef test_it(): ...", "--modelhealth-dump=d")
    return str(next((pytester.path / "d").iterdir())), live


def without_torch(*arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_dump_gives_the_live_findings_without_torch(pytester):
    dump, live = dump_of(pytester, "model=Cut")
    done = without_torch("check", dump)
    assert (done.returncode, done.stderr) == (1, "")
    said_live = " ".join(line[1:] for line in live.outlines if line.startswith("E "))
    findings = " ".join(said_live.partition("Reproduce:")[0].split())
    assert findings.startswith("no-gradient in first")
    assert findings in " ".join(done.stdout.split())
    assert "\n- first " in done.stdout


@pytest.mark.parametrize(
    "options", ["model=mlp", "model=Cut, allow=Allow('no-gradient', 'first', reason='probe')"]
)
def test_a_healthy_dump_exits_with_zero(pytester, capsys, options):
    assert main(["check", dump_of(pytester, options)[0]]) == 0
    assert capsys.readouterr().out.endswith("No findings.\n")


def test_a_partial_dump_is_not_called_healthy(tmp_path, capsys):
    build([{"fc:output": [1.0, 2.0]}], folder=tmp_path, finish=False)
    assert main(["check", str(tmp_path)]) == 2
    output = capsys.readouterr().out
    assert "did not finish" in output and "No findings" not in output


def test_the_layer_table_is_capped_until_all_is_asked_for(pytester, capsys):
    deep = "lambda: torch.nn.Sequential(*[torch.nn.LayerNorm(8) for _ in range(40)])"
    dump, _ = dump_of(pytester, f"model={deep}, inputs=synthetic.normal(4, 8), checks=()")
    main(["check", dump])
    assert "10 more layers; --all" in capsys.readouterr().out
    main(["check", dump, "--all"])
    assert "\n  39 " in capsys.readouterr().out


@pytest.mark.parametrize(("variable", "coloured"), [("FORCE_COLOR", True), ("NO_COLOR", False)])
def test_colour_follows_the_environment(pytester, capsys, monkeypatch, variable, coloured):
    dump, _ = dump_of(pytester, "model=mlp")
    capsys.readouterr()
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv(variable, "1")
    main(["check", dump])
    assert ("\x1b[" in capsys.readouterr().out) is coloured


def test_bad_input_is_one_line_and_status_two(tmp_path, capsys):
    assert main(["check", str(tmp_path / "absent")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("modelhealth: error:") and "absent" in line


@pytest.mark.parametrize("arguments", [[], ["chekc"], ["check"]])
def test_bad_usage_is_status_two(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_help_needs_no_torch():
    done = without_torch("--help")
    assert done.returncode == 0 and "check" in done.stdout
