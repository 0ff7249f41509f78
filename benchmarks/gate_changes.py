"""Pull requests with a known verdict, against the models of gate_models.py."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.gate_models import CLASSES, LENGTH, VOCAB, Decoder, Experts, Tagger, UNet, ViT
from pytest_modelhealth import examine, synthetic
from pytest_modelhealth.dump.names import is_under
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.gate.reading import profile_of

TEXT = {"inputs": synthetic.tokens(4, LENGTH, vocab=VOCAB, labels="next")}
IMAGES = {"inputs": synthetic.images(8, 3, 8)}
FAMILIES = {
    "llama": (Decoder, TEXT),
    "24 layers": (partial(Decoder, depth=24), TEXT),
    "experts": (partial(Decoder, depth=2, feed_forward=Experts), TEXT),
    "layer drop": (partial(Decoder, depth=4, layer_drop=0.25), TEXT),
    "lstm": (Tagger, TEXT),
    "vit": (ViT, IMAGES | {"targets": synthetic.labels(8, classes=CLASSES)}),
    "unet": (UNet, IMAGES | {"targets": synthetic.uniform(8, 1, 8, 8)}),
}


class Change(NamedTuple):
    family: str
    edits: tuple[str, ...]
    culprits: tuple[str, ...] = ()  # none for a refactor
    common: tuple[str, ...] = ()  # edits that the model has both before and after

    def __str__(self):
        return f"{' '.join((*self.common, self.family))}: {', '.join(self.edits) or 'unchanged'}"

    def blames(self, layer):
        return any(is_under(layer, culprit) for culprit in self.culprits)


EVERY_ATTENTION = tuple(f"blocks.{index}.attn" for index in range(3))
REFACTORS = [
    Change("llama", ("renamed", "shuffled", "joined")),
    Change("llama", ("renamed", "fused", "own norm")),
    Change("llama", ("functional head", "einsum", "checkpoint", "chunked")),
    Change("24 layers", ("renamed", "fused", "einsum")),
    Change("experts", ("renamed",)),
    Change("layer drop", ("renamed", "fused")),
    Change("lstm", ("split",)),
    Change("lstm", ("cells",)),
    Change("vit", ("functional", "embedding", "unfolded")),
    Change("unet", ("shifted", "no idle bias")),
]
HARMS = [
    Change("llama", ("1:no residual",), ("blocks.1",)),
    Change("llama", ("renamed", "1:no residual"), ("layers.1",)),
    Change("llama", ("unscaled",), EVERY_ATTENTION),
    Change("llama", ("unscaled",), EVERY_ATTENTION, common=("fused",)),
    Change("llama", ("1:sigmoid",), ("blocks.1.mlp",)),
    Change("llama", ("1:no norm",), ("blocks.1.norm2",)),
    Change("llama", ("1:narrow",), ("blocks.1.mlp",)),
    Change("llama", ("untied",), ("head", "embed")),
    Change("llama", ("dropout",), ("blocks",)),
    Change("24 layers", ("1:unscaled",), ("blocks.1.attn",)),
    Change("experts", ("1:ungated",), ("blocks.1",)),
    Change("layer drop", ("1:sigmoid",), ("blocks.1",)),
    Change("lstm", ("shallow",), ("rnn",)),
    Change("lstm", ("no bias",), ("hidden",)),
    Change("lstm", ("frozen",), ("embed",)),
    Change("lstm", ("wide init",), ("head",)),
    Change("lstm", ("relu",), ("hidden",)),
    Change("lstm", ("head rate",), ("head",)),
    Change("lstm", ("summed loss",), ("loss",)),
    Change("vit", ("1:no residual",), ("blocks.1",)),
    Change("vit", ("1:relu",), ("blocks.1",)),
    Change("vit", ("1:extra norm",), ("blocks.1.extra",)),
    Change("vit", ("wide init",), ("positions",)),
    Change("unet", ("no skip",), ("middle", "up2")),
    Change("unet", ("no norm",), ("down2",)),
    Change("unet", ("mean pool",), ("down1", "down2")),
]


def summed_loss(output, targets):
    return F.cross_entropy(output.flatten(0, 1), targets.flatten(), reduction="sum")


def hasty_head(model):
    rest = [tensor for name, tensor in model.named_parameters() if not name.startswith("head")]
    return torch.optim.Adam([{"params": rest}, {"params": model.head.parameters(), "lr": 3e-3}])


def profile(family, edits, seed):
    """One real run."""
    model, options = FAMILIES[family]
    if "summed loss" in edits:
        options = options | {"loss": summed_loss}
    if "head rate" in edits:
        options = options | {"optimizer": hasty_head}
    health = examine(lambda: model(set(edits)), seed=seed, checks=(), **options)
    return profile_of(whole(health.dump))
