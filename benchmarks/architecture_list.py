"""The `transformers` models of the sweep, and how each is shrunk. Only sizes are changed."""

from __future__ import annotations

from typing import Any

import torch
import transformers

MOST_PARAMETERS = 30_000_000
VOCAB = 512

# Applied to every config that has the setting, and whose default is larger.
SMALL = {
    64: "hidden_size d_model n_embd dim emb_dim word_embed_proj_dim embedding_size projection_dim "
    "attention_hidden_size pooler_hidden_size decoder_hidden_size output_hidden_size lru_width",
    128: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff d_inner dff hidden_dim "
    "n_inner ffn_hidden_size decoder_intermediate_size shared_expert_intermediate_size "
    "intermediate_size_mlp dense_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads decoder_num_attention_heads num_key_value_heads num_experts "
    "num_local_experts n_routed_experts num_hidden_layers n_layer n_layers num_layers",
    2: "encoder_layers decoder_layers num_decoder_layers num_encoder_layers num_experts_per_tok "
    "decoder_num_hidden_layers",
    16: "head_dim d_kv d_head",
    32: "moe_intermediate_size",
    256: "max_position_embeddings n_positions",
    VOCAB: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}

PATCHES = {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 2, 1]}
WINDOWS = {"image_size": 32, "patch_size": 2, "embed_dim": 16, "depths": [2, 2]}
SPEECH = {"conv_dim": (32,) * 7, "num_conv_pos_embeddings": 16}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
GROUPS = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
TOWERS = {"vision_config": PATCHES}


def plain(names: str) -> dict[str, dict[str, Any]]:
    return {name: {} for name in names.split()}


FAMILIES: dict[str, dict[str, dict[str, Any]]] = {
    "decoder": {
        **plain(
            "BloomForCausalLM BioGptForCausalLM CohereForCausalLM CTRLLMHeadModel "
            "FalconForCausalLM GemmaForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM "
            "GlmForCausalLM GPTBigCodeForCausalLM GPTNeoXForCausalLM GraniteForCausalLM "
            "MistralForCausalLM MptForCausalLM OlmoForCausalLM "
            "Olmo2ForCausalLM OpenAIGPTLMHeadModel PersimmonForCausalLM PhiForCausalLM "
            "Phi3ForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM SmolLM3ForCausalLM "
            "StableLmForCausalLM Starcoder2ForCausalLM XGLMForCausalLM"
        ),
        "CodeGenForCausalLM": {"rotary_dim": 8},
        "NemotronForCausalLM": {"num_key_value_heads": 2},
        "GPTJForCausalLM": {"rotary_dim": 8},
        "GPTNeoForCausalLM": {"attention_types": [[["global", "local"], 2]]},
    },
    "experts": {
        **plain(
            "GptOssForCausalLM GraniteMoeForCausalLM OlmoeForCausalLM PhimoeForCausalLM "
            "Qwen2MoeForCausalLM Qwen3MoeForCausalLM"
        ),
        "DeepseekV3ForCausalLM": {**LATENT, **GROUPS, "v_head_dim": 16, "head_dim": 8},
        "Glm4MoeForCausalLM": GROUPS,
    },
    "state-space": {
        **plain("FalconMambaForCausalLM RecurrentGemmaForCausalLM RwkvForCausalLM"),
        "JambaForCausalLM": {
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "use_mamba_kernels": False,
        },
        "Lfm2ForCausalLM": {"full_attn_idxs": [1, 3]},
        "Mamba2ForCausalLM": {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 8},
    },
    "encoder": {
        **plain(
            "BigBirdForMaskedLM CamembertForTokenClassification ConvBertForMaskedLM "
            "Data2VecTextForMaskedLM DebertaForMaskedLM DebertaV2ForSequenceClassification "
            "ElectraForQuestionAnswering ErnieForMultipleChoice FNetForMaskedLM "
            "LayoutLMForTokenClassification MegatronBertForMaskedLM MPNetForMaskedLM "
            "NystromformerForMaskedLM RobertaForSequenceClassification RoFormerForMaskedLM "
            "SqueezeBertForSequenceClassification XLMRobertaModel XLMWithLMHeadModel "
            "XLNetForSequenceClassification"
        ),
        "FunnelForSequenceClassification": {"block_sizes": [1, 1, 1]},
        "LongformerForMaskedLM": {"attention_window": 8},
        "MobileBertForMaskedLM": {"embedding_size": 32, "intra_bottleneck_size": 32},
    },
    "seq2seq": plain(
        "BartForConditionalGeneration BlenderbotForConditionalGeneration "
        "LongT5ForConditionalGeneration M2M100ForConditionalGeneration MarianMTModel "
        "MBartForConditionalGeneration MT5ForConditionalGeneration MvpForConditionalGeneration "
        "PegasusForConditionalGeneration PLBartForSequenceClassification UMT5Model"
    ),
    "vision": {
        "BeitForImageClassification": PATCHES,
        "BitForImageClassification": {"hidden_sizes": [32, 64], "depths": [2, 2], "num_groups": 4},
        "ConvNextV2ForImageClassification": {**STAGES, "image_size": 64},
        "CvtForImageClassification": {"embed_dim": [16, 24, 48], "depth": [1, 2, 3]},
        "DeiTForImageClassification": PATCHES,
        "Dinov2ForImageClassification": PATCHES,
        "FocalNetForImageClassification": WINDOWS,
        "MobileNetV1ForImageClassification": {"depth_multiplier": 0.25, "image_size": 64},
        "MobileViTV2ForImageClassification": {"width_multiplier": 0.25, "image_size": 64},
        "PoolFormerForImageClassification": STAGES,
        "RegNetForImageClassification": {**STAGES, "groups_width": 8},
        "SegformerForSemanticSegmentation": {**STAGES, "num_attention_heads": [1, 2, 3, 4]},
        "SwinForImageClassification": {**WINDOWS, "num_heads": [2, 4], "window_size": 4},
        "Swinv2ForImageClassification": {**WINDOWS, "num_heads": [2, 4], "window_size": 4},
        "TimesformerForVideoClassification": {**PATCHES, "num_frames": 2},
        "VideoMAEForVideoClassification": {**PATCHES, "num_frames": 4},
        "ViTMAEForPreTraining": PATCHES,
        "YolosForObjectDetection": {**PATCHES, "image_size": [32, 32], "num_detection_tokens": 4},
    },
    "audio": {
        "ASTForAudioClassification": {"max_length": 64, "num_mel_bins": 32},
        "Data2VecAudioForCTC": {**SPEECH, "num_conv_pos_embeddings": 2},
        "HubertForCTC": SPEECH,
        "MoonshineForConditionalGeneration": {
            "encoder_num_hidden_layers": 2,
            "encoder_num_attention_heads": 4,
        },
        "SEWForCTC": {"conv_dim": (32,) * 13, "num_conv_pos_embeddings": 16},
        "Speech2TextForConditionalGeneration": {"conv_channels": 64},
        "Wav2Vec2BertForSequenceClassification": {},
        "Wav2Vec2ConformerForCTC": {**SPEECH, "vocab_size": 32},
        "WavLMForSequenceClassification": SPEECH,
        "WhisperForConditionalGeneration": {"max_source_positions": 32},
    },
    "multimodal": {
        "BlipForConditionalGeneration": TOWERS,
        "ChineseCLIPModel": TOWERS,
        "GitForCausalLM": TOWERS,
        "LlavaForConditionalGeneration": TOWERS,
        "SiglipModel": TOWERS,
        "ViltForMaskedLM": PATCHES,
    },
    "time series": {
        "PatchTSMixerForPrediction": {"num_input_channels": 3},
        "PatchTSTForPrediction": {"num_input_channels": 3},
    },
}

PRETRAINED = {
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "microsoft/resnet-50": "AutoModelForImageClassification",
}


def shrunk(name: str, settings: dict[str, Any]) -> torch.nn.Module:
    """A small model of this class. It is sized on the meta device before it takes any memory."""
    model_class = getattr(transformers, name)
    config = small_config(model_class.config_class(), settings)
    with torch.device("meta"):
        count = sum(tensor.numel() for tensor in model_class(config).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"{name} still has {count:,} parameters: shrink its config further")
    return model_class(config)


def small_config(default: Any, settings: dict[str, Any]) -> Any:
    changes: dict[str, Any] = {}
    for key, value in vars(default).items():
        if isinstance(value, transformers.PretrainedConfig):
            changes[key] = small_config(value, settings.get(key, {}))
        elif key in settings or type(value) is not int:
            continue
        elif key in SIZES:
            changes[key] = min(value, SIZES[key])
        elif key.endswith(("_token_id", "_token_index")) and value >= VOCAB:
            changes[key] = VOCAB - 1 - (-value) % 64  # equal ids stay equal
    own = {key: value for key, value in settings.items() if key not in changes}
    return type(default)(**changes, **own)
