"""Small models whose `edits` switch on one change each, for the gate's benchmark and tests."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCAB, WIDTH, HEADS, LENGTH, CLASSES = 50, 32, 4, 12, 6


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x * x.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt() * self.gain


class Attention(nn.Module):
    def __init__(self, edits, bias=False):
        super().__init__()
        self.edits = edits
        self.names = ("wv", "wk", "wq") if "shuffled" in edits else ("q", "k", "v")
        if "fused" in edits:
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias)
        else:
            for name in self.names:
                self.add_module(name, nn.Linear(WIDTH, WIDTH, bias))
        self.out = nn.Linear(WIDTH, WIDTH, bias)

    def forward(self, x):
        if "fused" in self.edits:
            parts = self.qkv(x).chunk(3, -1)
        else:
            parts = [getattr(self, name)(x) for name in self.names]
        parts = parts[::-1] if "shuffled" in self.edits else parts
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        scale = 1.0 if "unscaled" in self.edits else (WIDTH // HEADS) ** -0.5
        if "einsum" in self.edits:
            scores = torch.einsum("bhqd,bhkd->bhqk", q, k) * scale
            future = torch.ones_like(scores, dtype=torch.bool).triu(1)
            mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class GatedFeedForward(nn.Module):
    def __init__(self, edits):
        super().__init__()
        self.edits, hidden = edits, 48 if "narrow" in edits else 64
        if "fused" in edits:
            self.gate_up = nn.Linear(WIDTH, 2 * hidden, False)
        else:
            self.gate, self.up = nn.Linear(WIDTH, hidden, False), nn.Linear(WIDTH, hidden, False)
        self.down = nn.Linear(hidden, WIDTH, False)

    def forward(self, x):
        fused = "fused" in self.edits
        if "joined" in self.edits:
            gate, up = F.linear(x, torch.cat([self.gate.weight, self.up.weight])).chunk(2, -1)
            return self.down(F.silu(gate) * up)
        gate, up = self.gate_up(x).chunk(2, -1) if fused else (self.gate(x), self.up(x))
        return self.down((torch.sigmoid if "sigmoid" in self.edits else F.silu)(gate) * up)


class Experts(nn.Module):
    """Each token goes to one of eight experts, so under some seeds an expert is never called."""

    def __init__(self, edits):
        super().__init__()
        self.edits, self.router = edits, nn.Linear(WIDTH, 8)
        experts = [nn.Linear(WIDTH, WIDTH) for _ in range(8)]
        if "wrapped" in edits:
            self.experts = nn.Sequential()
            for index, expert in enumerate(experts):
                self.experts.add_module(f"expert_{index}", nn.Sequential(expert))
        else:
            self.experts = nn.ModuleList(experts)

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1, keepdim=True)
        out = torch.zeros_like(x)
        for index in choice.unique().tolist():
            chosen = choice[..., 0] == index
            out[chosen] = self.experts[index](x[chosen])
        return out * (1 + weight if "ungated" in self.edits else weight)


class TopTwo(nn.Module):
    """Each row goes to two of four experts."""

    def __init__(self, edits):
        super().__init__()
        self.edits, self.router = edits, nn.Linear(WIDTH, 4, bias=False)
        self.experts, self.head = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, CLASSES)
        torch.rand(int("redrawn" in edits))

    def forward(self, x):
        by_hand = "summed" in self.edits
        scores = (x[:, None] * self.router.weight).sum(-1) if by_hand else self.router(x)
        top, chosen = scores.topk(2)
        if "dense" in self.edits:
            gates = scores.softmax(-1) * torch.zeros_like(scores).scatter(1, chosen, 1.0)
            gates = gates / gates.sum(-1, keepdim=True)
        else:
            gates = torch.zeros_like(scores).scatter(1, chosen, top.softmax(-1))
        outputs = F.relu(self.experts(x)).unflatten(-1, (4, WIDTH))
        return self.head((outputs * gates[..., None]).sum(1))


class Block(nn.Module):
    def __init__(self, edits, feed_forward):
        super().__init__()
        self.edits = edits
        norm = OwnNorm if "own norm" in edits else lambda: nn.RMSNorm(WIDTH, eps=1e-6)
        self.norm1, self.attn = norm(), Attention(edits)
        self.norm2 = nn.Identity() if "no norm" in edits else norm()
        self.mlp = feed_forward(edits)
        self.drop = nn.Dropout(0.5 if "dropout" in edits else 0.1)

    def forward(self, x):
        update = self.drop(self.attn(self.norm1(x)))
        x = update if "no residual" in self.edits else x + update
        if "chunked" in self.edits:
            return x + torch.cat([self.mlp(part) for part in self.norm2(x).chunk(3, 1)], 1)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    """Llama's layout. Block 1 alone gets the edits of the form "1:edit"."""

    def __init__(self, edits, depth=3, feed_forward=GatedFeedForward, layer_drop=0.0):
        super().__init__()
        self.edits, self.layer_drop = edits, layer_drop
        self.stack = "layers" if "renamed" in edits else "blocks"
        local = {edit.removeprefix("1:") for edit in edits}
        blocks = (Block(local if i == 1 else edits, feed_forward) for i in range(depth))
        self.add_module(self.stack, nn.ModuleList(blocks))
        self.embed, self.norm = nn.Embedding(VOCAB, WIDTH), nn.RMSNorm(WIDTH)
        if "functional head" not in edits:
            self.head = nn.Linear(WIDTH, VOCAB, False)
            self.head.weight = self.head.weight if "untied" in edits else self.embed.weight
        if "renamed" in edits:
            torch.rand(1)  # as when layers are built in another order
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids):
        x = self.embed(ids)
        for block in getattr(self, self.stack):
            if self.layer_drop and self.training and torch.rand(()) < self.layer_drop:
                continue
            x = (
                checkpoint(block, x, use_reentrant=False)
                if "checkpoint" in self.edits
                else block(x)
            )
        x = self.norm(x)
        return F.linear(x, self.embed.weight) if "functional head" in self.edits else self.head(x)


class Tagger(nn.Module):
    def __init__(self, edits):
        super().__init__()
        self.edits, self.embed = edits, nn.Embedding(VOCAB, WIDTH)
        if "cells" in edits:
            self.cells = nn.ModuleList(nn.LSTMCell(WIDTH, WIDTH) for _ in range(2))
        else:
            depths = (1, 1) if "split" in edits else (1,) if "shallow" in edits else (2,)
            self.rnn = nn.ModuleList(nn.LSTM(WIDTH, WIDTH, n, batch_first=True) for n in depths)
        self.hidden = nn.Linear(WIDTH, WIDTH, bias="no bias" not in edits)
        self.head = nn.Linear(WIDTH, VOCAB)
        self.embed.requires_grad_("frozen" not in edits)
        if "wide init" in edits:
            nn.init.normal_(self.head.weight, std=0.5)

    def forward(self, ids):
        x = self.embed(ids)
        for cell in getattr(self, "cells", ()):
            states = [None]
            for step in x.unbind(1):
                states.append(cell(step, states[-1]))
            x = torch.stack([hidden for hidden, _ in states[1:]], 1)
        for rnn in getattr(self, "rnn", ()):
            x = rnn(x)[0]
        return self.head((F.relu if "relu" in self.edits else torch.tanh)(self.hidden(x)))


class VisionBlock(nn.Module):
    def __init__(self, edits):
        super().__init__()
        self.edits = edits
        self.ln1, self.ln2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        up, self.down = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        if "functional" in edits:
            self.w, self.b = up.weight, up.bias
        else:
            self.up = up
        self.extra = nn.LayerNorm(64) if "extra norm" in edits else nn.Identity()

    def forward(self, x):
        y = self.ln1(x)
        x = x + self.attn(y, y, y, need_weights=False)[0]
        y = self.ln2(x)
        y = F.linear(y, self.w, self.b) if "functional" in self.edits else self.up(y)
        y = self.down(self.extra(F.relu(y) if "relu" in self.edits else F.gelu(y)))
        return y if "no residual" in self.edits else x + y


class ViT(nn.Module):
    def __init__(self, edits):
        super().__init__()
        self.edits = edits
        self.patch = nn.Linear(48, WIDTH) if "unfolded" in edits else nn.Conv2d(3, WIDTH, 4, 4)
        positions = torch.randn(4, WIDTH) * (1.0 if "wide init" in edits else 0.02)
        if "embedding" in edits:
            self.places = nn.Embedding.from_pretrained(positions, freeze=False)
        else:
            self.positions = nn.Parameter(positions[None])
        local = {edit.removeprefix("1:") for edit in edits}
        self.blocks = nn.Sequential(*(VisionBlock(local if i == 1 else edits) for i in range(3)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        if "unfolded" in self.edits:
            x = self.patch(F.unfold(images, 4, stride=4).mT)
        else:
            x = self.patch(images).flatten(2).mT
        x = x + (self.places(torch.arange(4)) if "embedding" in self.edits else self.positions)
        return self.head(self.norm(self.blocks(x)).mean(1))


class UNet(nn.Module):
    def __init__(self, edits):
        super().__init__()
        self.edits = edits

        def stage(fan_in, fan_out, norm=True):
            conv = nn.Conv2d(fan_in, fan_out, 3, padding=1, bias="no idle bias" not in edits)
            padding = [nn.Identity()] if "shifted" in edits else []
            momentum = 0.0 if "no momentum" in edits else 0.1
            norms = [nn.BatchNorm2d(fan_out, momentum=momentum)] if norm else []
            return nn.Sequential(*padding, conv, *norms, nn.ReLU(inplace="shifted" in edits))

        if "shifted" in edits:
            torch.rand(1)
        self.down1, self.down2 = stage(3, 8), stage(8, 8, norm="no norm" not in edits)
        self.middle, self.up2, self.up1 = stage(8, 8), stage(8, 8), stage(8, 8)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, images):
        pool = F.avg_pool2d if "mean pool" in self.edits else F.max_pool2d
        if "channels last" in self.edits:
            images = images.contiguous(memory_format=torch.channels_last)
        first = self.down1(images)
        second = self.down2(pool(first, 2))
        x = F.interpolate(self.middle(F.max_pool2d(second, 2)), scale_factor=2)
        x = self.up2(x if "no skip" in self.edits else x + second)
        return self.head(self.up1(F.interpolate(x, scale_factor=2) + first))
