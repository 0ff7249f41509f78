import pytest


@pytest.fixture
def large_blocks(monkeypatch, route):
    """Triton's interpreter takes as long for a large block as for a small one."""
    if route == "triton":
        monkeypatch.setattr("pytest_modelhealth.adapters.tensors.triton_kernels.BLOCK", 1 << 16)
        monkeypatch.setattr("pytest_modelhealth.adapters.tensors.triton_kernels.CHUNK", 1 << 17)
