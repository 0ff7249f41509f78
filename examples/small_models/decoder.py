import torch
from torch import nn
from torch.nn import functional as F


class Rotary(nn.Module):
    def forward(self, x, start):
        rates = 10000 ** -torch.linspace(0, 1, x.shape[-1] // 2, device=x.device)
        angles = torch.arange(start, start + x.shape[-2], device=x.device)[:, None] * rates
        (left, right), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([left * cos - right * sin, left * sin + right * cos], -1)


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.rotary = Rotary()
        self.out = nn.Linear(width, width)

    def forward(self, x, past):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        start = 0 if past is None else past[0].shape[2]
        q, k = self.rotary(q, start), self.rotary(k, start)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2)), (k, v)

    def attend(self, q, k, v):
        visible = q.new_ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool()
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)


class Block(nn.Module):
    def __init__(self, width, heads, attention):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = attention(width, heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x, past):
        mixed, present = self.attention(self.norm(x), past)
        x = x + mixed
        return x + self.mlp(x), present


class Decoder(nn.Module):
    def __init__(self, layers=2, width=32, heads=4, vocab=64, attention=Attention):
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(Block(width, heads, attention) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab, bias=False)

    def forward(self, ids, past_key_values=None, use_cache=False):
        x, cache = self.tokens(ids), []
        for index, block in enumerate(self.blocks):
            x, present = block(x, past_key_values and past_key_values[index])
            cache.append(present)
        logits = self.head(self.norm(x))
        return (logits, cache) if use_cache else logits
