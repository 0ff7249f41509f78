"""Architectures that fairseq-train finds through --user-dir."""

from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer_lm import TransformerLanguageModel, base_lm_architecture


@register_model_architecture("transformer_lm", "small_lm")
def small_lm(args):
    args.decoder_layers, args.decoder_attention_heads = 2, 2
    args.decoder_embed_dim = args.decoder_input_dim = args.decoder_output_dim = 32
    args.decoder_ffn_embed_dim = 64
    base_lm_architecture(args)


@register_model("cut_lm")
class CutLanguageModel(TransformerLanguageModel):
    """The planted bug: the first layer's feed-forward branch is cut out of the graph."""

    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        layer = model.decoder.layers[0]
        activation = layer.activation_fn
        layer.activation_fn = lambda x: activation(x).detach()
        return model


register_model_architecture("cut_lm", "small_cut_lm")(small_lm)
