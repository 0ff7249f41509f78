"""This test fails, to show a mismatch. It runs only when named: pytest examples/broken_cache.py"""

from small_models.decoder import Attention, Decoder
from torch.nn import functional as F

from pytest_modelhealth import model_health, parity, synthetic


class ShortcutAttention(Attention):
    """Right in training and for one new token. But `is_causal` aligns its mask with the first
    key, so several new tokens see only the start of the cache.
    """

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)


@model_health(
    model=lambda: Decoder(attention=ShortcutAttention),
    inputs=synthetic.tokens(4, 16, vocab=64, labels="next"),
    compare=[parity.cached()],
)
def test_decoding(): ...
