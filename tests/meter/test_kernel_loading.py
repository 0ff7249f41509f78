"""The kernel is optional, says whether it is in use, and refuses calls that it can tell are bad."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pytest_modelhealth.backends import kernel
from tests.support.metering import assert_describes, measured, needs_kernel

ROOT = Path(__file__).parents[2]


@needs_kernel
def test_it_is_described_without_importing_torch_or_numpy():
    code = (
        "import sys; from pytest_modelhealth.backends.kernel import describe;"
        "print(describe(), {'torch', 'numpy'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert printed in ("C kernel (AVX2) set()", "C kernel (portable) set()")


def test_it_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("MODELHEALTH_KERNEL", "off")
    assert kernel.load() is None
    assert kernel.describe() == "torch (MODELHEALTH_KERNEL=off)"


def test_torch_stands_in_when_it_is_not_built(monkeypatch):
    monkeypatch.delenv("MODELHEALTH_KERNEL", raising=False)
    monkeypatch.setitem(sys.modules, "pytest_modelhealth.backends._kernel", None)
    assert kernel.describe() == "torch (the C kernel is not built)"
    assert_describes(measured("kernel", torch.arange(9.0)), torch.arange(9.0))


@pytest.mark.skipif(sys.platform == "win32", reason="MSVC is not chosen through CC")
def test_the_build_succeeds_with_no_compiler(tmp_path):
    pytest.importorskip("setuptools")
    shutil.copy(ROOT / "setup.py", tmp_path)
    sources = Path("pytest_modelhealth/backends")
    shutil.copytree(ROOT / sources, tmp_path / sources, ignore=shutil.ignore_patterns("*.so"))
    build = subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--inplace"],
        cwd=tmp_path,
        env={**os.environ, "CC": "no-such-compiler"},
        capture_output=True,
        text=True,
    )
    assert build.returncode == 0
    assert "no-such-compiler" in build.stdout + build.stderr
    assert not list(tmp_path.rglob("*.so"))


@needs_kernel
@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((bytearray(), 0, 1), TypeError),
        ((b"", 0, 0, 8), TypeError),
        ((bytearray(), 0, "1", 8), TypeError),
        ((bytearray(), 99, 1, 8), ValueError),
        ((bytearray(), 0, -1, 8), ValueError),
        ((bytearray(), 0, 1, 0), ValueError),
    ],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error):
        kernel.load().measure(*arguments)
