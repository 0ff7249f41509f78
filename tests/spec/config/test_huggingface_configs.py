import json
import sys

import pytest

pytest.importorskip("transformers")

import torch
import transformers

from pytest_modelhealth import ModelHealthError, examine
from tests.support.configs import build, options_of, write

IS_VERSION_4 = transformers.__version__.startswith("4.")
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "vocab_size": 99,
}


def saved(kind, **fields):
    transformers.AutoConfig.for_model(kind, **fields).save_pretrained(kind)
    return kind


def test_a_folder_gives_its_architecture_with_fields_that_follow_the_overrides():
    folder = saved("qwen2", architectures=["Qwen2ForCausalLM"], dtype="bfloat16", pad_token_id=5000)
    model = build(folder, SMALL)
    assert type(model).__name__ == "Qwen2ForCausalLM"
    assert model.dtype == torch.float32
    assert len(model.model.layers) == 2
    if not IS_VERSION_4:  # 4.50 has no such field
        assert len(model.config.layer_types) == 2
    assert model(torch.ones(1, 3, dtype=torch.long)).logits.shape == (1, 3, 99)


@pytest.mark.parametrize(("head_dim", "expected"), [(128, 8), (64, 64)])
def test_head_dim_follows_only_if_it_was_derived(head_dim, expected):
    config = build(saved("llama", head_dim=head_dim, num_key_value_heads=8), SMALL).config
    assert (config.head_dim, config.num_key_value_heads) == (expected, 4)


def test_defaults_and_aliases_can_be_overridden():
    write("config.json", json.dumps({"model_type": "gpt2"}))
    overrides = ["num_hidden_layers=1", "n_embd=24", "vocab_size=50", "num_labels=5"]
    model = build("config.json", overrides, component="AutoModelForTokenClassification")
    assert len(model.transformer.h) == 1
    assert model.classifier.weight.shape == (5, 24)


def test_sub_configs():
    overrides = {f"text_config.{key}": value for key, value in SMALL.items()}
    vision = {key: value for key, value in SMALL.items() if key != "vocab_size"}
    # 4.50 has no AutoModel for LLaVA.
    named = {"architectures": ["LlavaForConditionalGeneration"]} if IS_VERSION_4 else {}
    model = build(saved("llava", **named), {**overrides, "vision_config": vision})
    assert model.config.text_config.head_dim == 8
    assert sum(weight.numel() for weight in model.parameters()) < 200_000


def test_the_seed_decides_the_weights():
    folder = saved("llama", architectures=["LlamaForCausalLM"])
    first, again, other = (examine(folder, overrides=SMALL, seed=s, checks=[]) for s in (0, 0, 1))
    assert first.loss.max() == again.loss.max() != other.loss.max()


@pytest.mark.parametrize(
    ("fields", "overrides", "message"),
    [
        ({}, {"hiden_size": 8}, "no such key. Did you mean 'hidden_size'"),
        ({"model_type": "lama"}, {}, "no model_type 'lama'. Did you mean 'llama'"),
        ({"architectures": ["AutoModelForCTC"]}, {}, "no AutoModelForCTC for .* 'llama'. Name"),
        ({"architectures": ["LlamaForLM"]}, {}, "no model class 'LlamaForLM'"),
    ],
)
def test_mistakes(fields, overrides, message):
    write("config.json", json.dumps({"model_type": "llama", **fields}))
    with pytest.raises(ModelHealthError, match=message):
        build("config.json", overrides)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModelHealthError, match=r"pytest-modelhealth\[transformers\]"):
        build({"model_type": "llama"})


@pytest.mark.parametrize(
    ("fields", "overrides", "precision"),
    [
        ({"dtype": "bfloat16"}, {}, "bf16"),
        ({"torch_dtype": "float16"}, {}, "fp16"),
        ({"dtype": "bfloat16"}, {"dtype": "float32"}, None),
        ({}, {}, None),
    ],
)
def test_the_dtype_is_the_precision_of_the_run(fields, overrides, precision):
    assert options_of({"model_type": "gpt2", **fields}, overrides).get("precision") == precision
