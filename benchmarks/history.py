"""Gates each release of transformers' Llama and GPT-2 against the release before it.

    python -m benchmarks.history FOLDER [RELEASE ...]

The wheels are fetched from PyPI into FOLDER, about 500 MB. It prints a line for each model and
release, and keeps the gate's report and the diff of the model's file in FOLDER, to be read.
"""

import difflib
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401  # once, before the forks

import pytest_modelhealth.plugin.examination  # noqa: F401
from pytest_modelhealth.report.summary import comparison_of

# The last patch of each minor release since Llama's first.
RELEASES = """
4.28.1 4.29.2 4.30.2 4.31.0 4.32.1 4.33.3 4.34.1 4.35.2 4.36.2 4.37.2 4.38.2 4.39.3 4.40.2 4.41.2
4.42.4 4.43.4 4.44.2 4.45.2 4.46.3 4.47.1 4.48.3 4.49.0 4.50.3 4.51.3 4.52.4 4.53.3 4.54.1 4.55.4
4.56.2 4.57.6 5.0.0 5.1.0 5.2.0 5.3.0 5.4.0 5.5.4 5.6.2 5.7.0 5.8.1 5.9.0 5.10.4 5.11.0 5.12.1
5.13.1 5.14.1 5.15.1 5.16.1 5.17.0 5.18.0 5.19.0 5.20.2 5.21.1 5.22.2 5.23.0
"""
MODELS = ("llama", "gpt2")
KEPT = re.compile(
    r"^(?!.*/models/\w+/)|/(llama|gpt2|auto|encoder_decoder)/|/configuration_|/_|/tokenization_"
)
HIDDEN = ("kernels", "accelerate", "peft", "torchvision", "sklearn", "scipy", "pandas", "PIL")
NEEDS = {
    "4": ["huggingface_hub==0.36.0", "tokenizers==0.22.1", "requests", "urllib3"],
    "5": ["huggingface_hub>=1.5,<2", "httpx", "httpcore"],
}
TESTS = """
import transformers as hf
from pytest_modelhealth import model_health, synthetic

pytestmark = model_health(inputs=synthetic.tokens(4, 16, vocab=128), output="logits")
SIZES = dict(vocab_size=128, hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
SIZES.update(max_position_embeddings=32, bos_token_id=1, eos_token_id=2, pad_token_id=0)

@model_health(model=lambda: hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=64, **SIZES)))
def test_llama(): ...

@model_health(model=lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES)))
def test_gpt2(): ...
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "-q", "--no-deps"], check=True)


def unpack(folder, release):
    """Without the other models, and without the check of its neighbours' versions."""
    wheel, site = (
        folder / f"transformers-{release}-py3-none-any.whl",
        folder / release / "site-packages",
    )
    if not wheel.exists():
        pip("download", f"transformers=={release}", "-d", folder)
    if not (needs := folder / f"needs-{release[0]}").exists():
        pip("install", "--target", needs, *NEEDS[release[0]])
    if not site.exists():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site, filter(KEPT.search, archive.namelist()))
        (site / "transformers/dependency_versions_check.py").write_text("dep_version_check = print")
        if "from . import (" in (listing := site / "transformers/models/__init__.py").read_text():
            listing.write_text("")
    return site, needs


def gate(project, site, needs):
    """In a fork: compare with the baselines of the release before, then replace them."""
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", HF_HUB_OFFLINE="1")
    sys.path[:0] = [str(site), str(needs)]
    sys.modules.update(dict.fromkeys(HIDDEN))  # optional, and too new for most releases
    os.chdir(project)
    with (site / "output.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    common = [
        "-p",
        "pytest_modelhealth.plugin",
        "-q",
        "--tb=short",
        "-c",
        os.devnull,
        "--rootdir=.",
    ]
    pytest.main([*common, "--modelhealth", f"--modelhealth-report={site / 'report.json'}"])
    shutil.rmtree("__modelhealth__", ignore_errors=True)
    pytest.main([*common, "--modelhealth-update"])


def main(folder, releases):
    shutil.rmtree(project := folder / "project", ignore_errors=True)
    project.mkdir(parents=True)
    (project / "test_models.py").write_text(TESTS)
    sources = dict.fromkeys(MODELS, ())
    for release in releases:
        site, needs = unpack(folder, release)
        process = multiprocessing.get_context("fork").Process(
            target=gate, args=(project, site, needs)
        )
        process.start()
        process.join()
        for test in json.loads((site / "report.json").read_text())["tests"]:
            model = test["nodeid"].rpartition("_")[2]
            new = (site / f"transformers/models/{model}/modeling_{model}.py").read_text("utf-8")
            diff = list(difflib.unified_diff(sources[model], new.splitlines(), lineterm=""))
            (site / f"{model}.diff").write_text("\n".join(diff), "utf-8")
            sources[model] = new.splitlines()
            changed = sum(line[0] in "+-" for line in diff[2:])
            said = comparison_of(test["gate"]) if test["gate"] else test["error"].splitlines()[0]
            found = ", ".join(f"{one['kind']} in {one['layer']}" for one in test["findings"])
            print(f"{release:8}{model:6}{changed:5} lines   {said}   {found}".rstrip(), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or RELEASES.split())
