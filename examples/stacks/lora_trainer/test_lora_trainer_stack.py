"""Hugging Face's Trainer on a small Llama with LoRA adapters, warming up from a rate of 0."""

import tempfile
from functools import partial

import pytest
import torch

from pytest_modelhealth import examine, model_health

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def fine_tune(zeroes_both_factors=False):
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)
    if zeroes_both_factors:
        attention = model.base_model.model.model.layers[1].self_attn
        torch.nn.init.zeros_(attention.v_proj.lora_A["default"].weight)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (64, 16))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=100_000,
            warmup_steps=100,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            use_cpu=True,
            report_to=[],
        )
        transformers.Trainer(model, arguments, train_dataset=texts).train()


@model_health(train=fine_tune, causal=True)
def test_only_the_adapters_learn(health):
    assert health.grad_norm("**.lora_B") > 0
    assert health.grad_norm("**.mlp") == 0


def test_an_adapter_that_can_never_leave_zero_is_named():
    (finding,) = examine(train=partial(fine_tune, zeroes_both_factors=True)).findings
    assert "layers.1.self_attn.v_proj" in finding.layer
