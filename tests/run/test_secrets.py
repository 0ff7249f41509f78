"""Keys stay out of errors and dumps, and the rest of the text stays."""

import runpy
import sys

import pytest
import torch

from pytest_modelhealth import ModelHealthError, examine, record
from pytest_modelhealth.redaction import redact

ISSUED = "hf_" + "NotRealNotRealNotRealNotRealNotReal"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("logged in with {}", ISSUED),
        ("using {}", "0a1b2c3d4e" * 4),
        ("train.py --hub-token {} --steps 3", "letmein2024"),
        ("['train.py', '--password', '{}']", "swordfish"),
        ("WANDB_API_KEY={} python train.py", "swordfish"),
        ("Namespace(lr=0.1, api_key='{}')", "sword fish"),
        ('{{"client_secret": "{}"}}', "swordfish"),
        ("Authorization: Bearer {}", "abc.def-123"),
        ("postgres://me:{}@db/runs", "p@ss"),
        ("https://store/data?sig={}&v=2", "a1b2c3d4%2F"),
        ("-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----", "MIIE"),
    ],
)
def test_a_secret_is_hidden(text, secret):
    shown = redact(text.format(secret))
    assert secret not in shown and "***" in shown


@pytest.mark.parametrize(
    "text",
    [
        "train.py --tokenizer gpt2-medium --max-tokens 40960000 --pad-token '<|endoftext|>'",
        "KeyError: 'encoder.layers.0.weight'",
        "Missing key: encoder.layers.0.weight",
        "out = self.attention(query=q, key=hidden_states, value=hidden_states)",
        "token = self.embedding1(ids)",
        "key = self.k_proj1.weight",
        "Wav2Vec2ForSequenceClassification has no attribute 'fc'",
        "password=None, secret=os.environ['NAME']",
        'File "/home/me/runs/2024/exp12/checkpoints/train.py", line 3',
    ],
)
def test_what_only_resembles_one_stays(text):
    assert redact(text) == text


def test_a_failing_command_shows_its_output_without_its_secrets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STORE_PASSWORD", "correct horse")
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        f"print('got', sys.argv[2], os.environ['STORE_PASSWORD'], '{ISSUED}')\n"
        "sys.exit('no such data set')"
    )
    with pytest.raises(ModelHealthError) as raised:
        examine(train=[sys.executable, "train.py", "--api-key", "swordfish"])
    assert "--api-key ***\n  got *** *** ***\n  no such data set" in str(raised.value)


def test_a_dump_holds_no_secret_and_no_path_outside_the_root(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def forward(self, x):\n"
        f"        return self[0](x)  # {ISSUED}\n"
    )
    model = runpy.run_path(str(tmp_path / "net.py"))["Net"](torch.nn.Linear(2, 2))
    with record(model, to="dump"):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.randn(4, 2)).sum().backward()
        optimizer.step()
    header = (tmp_path / "project/dump/rank-0/header.json").read_text()
    assert '".../net.py:4": "return self[0](x)  # ***"' in header
    assert str(tmp_path) not in header
