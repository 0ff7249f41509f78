"""The kernel is optional, says whether it is in use, and refuses calls that it can tell are bad."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pytest_modelhealth.adapters import kernel
from tests.support.metering import assert_describes, measured, needs_kernel
from tests.support.paths import ROOT


@needs_kernel
def test_it_is_described_without_importing_torch_or_numpy():
    code = (
        "import sys; from pytest_modelhealth.adapters.kernel import describe;"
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
    monkeypatch.setitem(sys.modules, "pytest_modelhealth.adapters._kernel", None)
    assert kernel.describe() == "torch (the C kernel is not built)"
    assert_describes(measured("kernel", torch.arange(9.0)), torch.arange(9.0))


def test_a_build_with_rows_of_another_width_is_not_used(monkeypatch):
    stale = SimpleNamespace(WIDTH=10)
    monkeypatch.setitem(sys.modules, "pytest_modelhealth.adapters._kernel", stale)
    assert kernel.load() is None


@pytest.mark.skipif(sys.platform == "win32", reason="MSVC is not chosen through CC")
def test_the_build_succeeds_with_no_compiler(tmp_path):
    pytest.importorskip("setuptools")
    shutil.copy(ROOT / "setup.py", tmp_path)
    sources = Path("pytest_modelhealth/adapters")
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
        ((0, bytearray(), ()), TypeError),
        ((0, b"", (), None, None), TypeError),
        ((0, bytearray(), [], None, None), TypeError),
        ((99, bytearray(), (), None, None), ValueError),
    ],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error):
        kernel.load().bind(*arguments)


EXPORTS = [torch._C._to_dlpack, getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)]


@needs_kernel
@pytest.mark.parametrize("export", list(filter(None, EXPORTS)), ids=lambda one: type(one).__name__)
def test_the_kernel_reads_dense_floats_and_hands_on_the_rest(export):
    extension, rows, x = kernel.load(), bytearray(), torch.arange(24.0).view(2, 3, 4)
    add = extension.bind(extension.MEASURE, rows, (torch.Tensor,), export, lambda _: -1)
    subtract = extension.bind(extension.SUBTRACT, rows, (torch.Tensor,), export, lambda *_: -1)
    read = [x, x.permute(2, 0, 1), x[1], x[:1, :1], x.double(), x.bfloat16(), x.sum()]
    assert list(map(add, read)) == list(range(len(read)))
    for row, tensor in zip(np.frombuffer(bytes(rows)).reshape(len(read), -1), read, strict=True):
        assert_describes(row, tensor)
    freed = torch.ones(64)[8:]
    freed.untyped_storage().resize_(0)
    gaps = [x[:, :2], x[..., ::2], x[0, 0].expand(4, 4), x[:0], freed, torch._neg_view(x)]
    others = [x.half(), x.long(), x.to_sparse(), x.to("meta"), torch.nn.Parameter(x), "text"]
    assert {add(one) for one in (*gaps, *others)} == {-1}
    square = x[0, :, :3].contiguous()
    assert {subtract(square, one) for one in (square.T, square.double(), square[:2])} == {-1}
    with pytest.raises(TypeError):
        add(x, x)
