import pytest
import torch
import torch.nn.functional as F

from pytest_modelhealth import examine, synthetic
from tests.support.feeds import fed

hf = pytest.importorskip("transformers")

SIZES = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
TEXT = {**SIZES, "vocab_size": 40, "bos_token_id": 1, "eos_token_id": 39}
VISION = {**SIZES, "image_size": 16, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 40, "d_model": 8, "num_layers": 1, "num_heads": 2, "d_ff": 8, "d_kv": 4}


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT)).eval()


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    return peft.get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), config)


def llava():
    vision = {**VISION, "model_type": "clip_vision_model"}
    config = hf.LlavaConfig(
        vision_config=vision, text_config=TEXT, image_token_index=5, vision_feature_layer=-1
    )
    return hf.LlavaForConditionalGeneration(config)


def wav2vec2():
    config = hf.Wav2Vec2Config(**SIZES, conv_dim=(4,) * 7, num_conv_pos_embedding_groups=2)
    return hf.Wav2Vec2ForCTC(config)


MODELS = {
    "causal": (gpt2, "input_ids labels"),
    "no pad token": (
        lambda: hf.GPT2ForSequenceClassification(hf.GPT2Config(**TEXT)),
        "input_ids labels",
    ),
    "masked": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), "input_ids labels"),
    "regression": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT, num_labels=1)),
        "input_ids labels",
    ),
    "answers": (
        lambda: hf.BertForQuestionAnswering(hf.BertConfig(**TEXT)),
        "input_ids start_positions end_positions",
    ),
    "seq2seq": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(**SEQ2SEQ, decoder_start_token_id=0)),
        "input_ids labels",
    ),
    "no start token": (
        lambda: hf.T5ForSequenceClassification(hf.T5Config(**SEQ2SEQ, decoder_start_token_id=None)),
        "input_ids labels decoder_input_ids",
    ),
    "vision": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION)), "pixel_values labels"),
    "audio": (wav2vec2, "input_values labels"),
    "dual encoder": (
        lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION)),
        "input_ids pixel_values return_loss",
    ),
    "image and text": (llava, "input_ids pixel_values labels"),
    "peft": (lora, "input_ids labels"),
}


@pytest.mark.parametrize(("build", "arguments"), MODELS.values(), ids=MODELS)
def test_inferred_inputs_bring_the_models_own_loss(build, arguments):
    run = fed(build())
    assert list(run.batch.kwargs) == arguments.split()
    assert run.loss is run.output.loss and run.loss.isfinite()
    assert run.feed.batch_dim == (None if "return_loss" in arguments else 0)


def test_a_model_with_no_head_is_trained_on_random_targets():
    run = fed(hf.T5Model(hf.T5Config(**SEQ2SEQ)))
    assert list(run.batch.kwargs) == ["input_ids", "decoder_input_ids"]
    assert "random targets" in run.inferred["loss"]


def test_a_tower_that_gets_no_image_is_skipped_and_the_rest_is_checked():
    model = llava()
    model.get_decoder().spare = torch.nn.Linear(2, 2)
    health = examine(model, inputs=synthetic.tokens(2, 6, vocab=5))
    assert [one.layer.rpartition(".")[2] for one in health.findings] == ["spare"]
    assert "no image" in health.skipped["unfed-layers"]
    assert all(one.requires_grad for one in model.parameters())


def test_a_promise_about_padding_brings_a_padded_batch():
    batch = fed(gpt2(), padding_mask="attention_mask").batch.kwargs
    assert torch.equal(batch["labels"] == -100, batch["attention_mask"] == 0)
    assert not batch["attention_mask"].all()


@pytest.mark.parametrize(
    "inputs",
    [
        synthetic.tokens(3, 7, vocab=40),
        synthetic.tokens(3, 7, vocab=40, labels="next"),
        synthetic.tokens(3, 7, vocab=40, labels="same"),
    ],
)
def test_a_causal_model_shifts_its_labels_exactly_once(inputs):
    run = fed(gpt2(), inputs=inputs)
    ids = synthetic.tokens(3, 7, vocab=40).draw()
    expected = F.cross_entropy(run.output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    torch.testing.assert_close(run.loss, expected)


@pytest.mark.parametrize("labels", [None, "next"])
def test_a_text_of_one_token_has_a_finite_loss(labels):
    assert fed(gpt2(), inputs=synthetic.tokens(2, 1, vocab=40, labels=labels)).loss.isfinite()


def test_given_targets_are_used_in_place_of_synthetic_labels():
    model = hf.BertForSequenceClassification(hf.BertConfig(**TEXT))
    run = fed(model, targets=torch.tensor([0, 1, 1, 0]))
    assert run.loss == F.cross_entropy(run.output.logits, torch.tensor([0, 1, 1, 0]))


def test_a_users_loss_may_read_the_models_own():
    run = fed(gpt2(), loss=lambda output, _: output.loss * 2)
    assert run.loss == run.output.loss * 2
