import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_modelhealth import ModelHealthError
from pytest_modelhealth.adapters.devices import seeded
from pytest_modelhealth.adapters.torch.memory import (
    VARIABLE,
    check_fits,
    memory_guard,
    memory_limit,
)
from tests.support.configs import write


@pytest.fixture(autouse=True)
def a_small_machine(monkeypatch):
    monkeypatch.setenv(VARIABLE, "20MiB")


def guarded(factory):
    with seeded(1), memory_guard(factory):
        model = factory()
    check_fits(model)
    return model


def stack(depth):
    return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(depth)))  # 1 MiB each


def frozen_stack():
    return nn.Sequential(stack(12).requires_grad_(False), nn.Linear(512, 2))


@pytest.mark.parametrize(("factory", "builds"), [(lambda: stack(2), 1), (frozen_stack, 2)])
def test_a_model_that_fits_has_the_weights_of_a_plain_call(factory, builds):
    calls = []
    model = guarded(lambda: calls.append(1) or factory())
    with seeded(1):
        assert all(map(torch.equal, model.parameters(), factory().parameters()))
    assert len(calls) == builds


def test_the_estimate_is_of_the_whole_model():
    estimate = r"about 5.0 GiB .*weights 1.0 GiB, gradients 1.0 GiB, optimizer state 2.0 GiB"
    with pytest.raises(ModelHealthError, match=f"{estimate}.*overrides.*{VARIABLE}"):
        guarded(lambda: stack(1024))


def needs_values():
    return stack(1000 + int(torch.rand(1).item()))


@pytest.mark.parametrize(
    "factory",
    [
        lambda: nn.Linear(10**6, 10**6),
        lambda: nn.ParameterList([torch.randn(10**6, 10**6)]),
        lambda: nn.ParameterList([nn.Parameter(torch.Tensor(512, 512)) for _ in range(30)]),
        lambda: nn.ParameterList([torch.eye(10**7)]),
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, batch_first=True), 100),
        needs_values,
        lambda: nn.Sequential(nn.Linear(2, 2), stack(1024)),
    ],
)
def test_each_way_of_allocating_is_refused(factory):
    with pytest.raises(ModelHealthError, match=r"too large.*overrides"):
        guarded(factory)


def test_calls_are_watched_again_from_the_first_large_parameter():
    def factory():
        with torch.device("cpu"):
            return nn.Linear(2, 2), stack(1), torch.randn(10**6, 10**6)

    with pytest.raises(ModelHealthError, match="needs at least"):
        guarded(factory)
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_temporary_tensors_do_not_add_up():
    with memory_guard():
        total = sum(torch.ones(512, 512).mean() for _ in range(100))
    assert total == 100


def test_an_instance_is_checked_and_the_limit_can_be_raised(monkeypatch):
    model = stack(5)
    with pytest.raises(ModelHealthError, match=r"about 25.0 MiB"):
        check_fits(model)
    monkeypatch.setenv(VARIABLE, "0.5 GB")
    check_fits(model)
    monkeypatch.setenv(VARIABLE, "plenty")
    with pytest.raises(ModelHealthError, match="is not a size"):
        check_fits(model)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/pod/job", "pod/memory.max"), ("4:memory:/docker/1", "memory/memory.limit_in_bytes")],
)
def test_a_container_s_limit_counts(tmp_path, monkeypatch, membership, file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(VARIABLE)
    write("proc/self/cgroup", f"5:cpu:/\n{membership}\n")
    write("sys/fs/cgroup/pod/job/memory.max", "max\n")
    write(f"sys/fs/cgroup/{file}", "1000000\n")
    assert memory_limit(system=Path.cwd()) == (1_000_000, "this container's memory limit")


SEVENTY_BILLION = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (8 * 2**30, 8 * 2**30))
from pytest_modelhealth import ModelHealthError, examine
try:
    examine({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256,
        "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8,
    })
except ModelHealthError as error:
    print(error)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -v is enforced on Linux only")
def test_a_70b_config_is_refused_under_ulimit_with_nothing_filled(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.delenv(VARIABLE)
    command = [sys.executable, "-c", SEVENTY_BILLION]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    message, peak_kib = result.stdout.splitlines()
    assert "about 1.3 TiB" in message
    assert int(peak_kib) < 1.5 * 2**20
