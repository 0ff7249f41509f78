"""Pull requests with a known verdict, against the models of gate_models.py."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks import gate_models as models
from benchmarks.gate_models import CLASSES, LENGTH, VOCAB, WIDTH, Decoder, Experts
from pytest_modelhealth import synthetic
from pytest_modelhealth.compare.canonical import canonical
from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.dump.names import is_under
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.report.text import Style
from pytest_modelhealth.run.context import RunContext
from pytest_modelhealth.run.examine import resolve, run
from pytest_modelhealth.run.gating import Baseline, Gate, sketching
from pytest_modelhealth.run.hooks import current_hooks

TEXT = {"inputs": synthetic.tokens(4, LENGTH, vocab=VOCAB, labels="next")}
IMAGES = {"inputs": synthetic.images(8, 3, 8)}
FAMILIES = {
    "llama": (Decoder, TEXT),
    "24 layers": (partial(Decoder, depth=24), TEXT),
    "experts": (partial(Decoder, depth=2, feed_forward=Experts), TEXT),
    "layer drop": (partial(Decoder, depth=4, layer_drop=0.25), TEXT),
    "bfloat16": (partial(Decoder, depth=2), TEXT | {"precision": "bf16"}),
    "near a tie": (models.TopTwo, {"targets": synthetic.labels(16, classes=CLASSES)}),
    "lstm": (models.Tagger, TEXT),
    "vit": (models.ViT, IMAGES | {"targets": synthetic.labels(8, classes=CLASSES)}),
    "unet": (models.UNet, IMAGES | {"targets": synthetic.uniform(8, 1, 8, 8)}),
}


class Change(NamedTuple):
    family: str
    edits: tuple[str, ...]
    culprits: tuple[str, ...] = ()  # none for a refactor; "" is the model's own forward
    common: tuple[str, ...] = ()  # edits that the model has both before and after

    def __str__(self):
        return f"{' '.join((*self.common, self.family))}: {', '.join(self.edits) or 'unchanged'}"

    def blames(self, layer):
        return any(is_under(layer, one) if one else not layer for one in self.culprits)


EVERY_ATTENTION = tuple(f"blocks.{index}.attn" for index in range(3))
REFACTORS = [
    Change("llama", ("renamed", "shuffled", "joined")),
    Change("llama", ("renamed", "fused", "own norm")),
    Change("llama", ("functional head", "einsum", "checkpoint", "chunked")),
    Change("24 layers", ("renamed", "fused", "einsum")),
    Change("24 layers", ("einsum", "own norm")),
    Change("24 layers", ("einsum", "joined")),
    Change("bfloat16", ("einsum",)),
    Change("bfloat16", ("joined", "chunked")),
    Change("bfloat16", ("renamed", "fused")),
    Change("near a tie", ("summed",)),
    Change("near a tie", ("dense",)),
    Change("near a tie", ("summed", "dense", "redrawn")),
    Change("experts", ("renamed",)),
    Change("experts", ("renamed", "wrapped", "fused")),
    Change("experts", ("einsum",)),
    Change("layer drop", ("renamed", "fused")),
    Change("lstm", ("split",)),
    Change("lstm", ("cells",)),
    Change("vit", ("functional", "embedding", "unfolded")),
    Change("unet", ("shifted", "no idle bias")),
    Change("unet", ("channels last",)),
    Change("unet", ("shifted", "channels last")),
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
    Change("bfloat16", ("1:unscaled",), ("blocks.1.attn",)),
    Change("experts", ("1:ungated",), ("blocks.1",)),
    Change("layer drop", ("1:sigmoid",), ("blocks.1",)),
    Change("lstm", ("shallow",), ("rnn",)),
    Change("lstm", ("no bias",), ("hidden",)),
    Change("lstm", ("frozen",), ("embed",)),
    Change("lstm", ("wide init",), ("head",)),
    Change("lstm", ("relu",), ("",)),
    Change("lstm", ("head rate",), ("head",)),
    Change("lstm", ("summed loss",), ("loss",)),
    Change("vit", ("1:no residual",), ("blocks.1",)),
    Change("vit", ("1:relu",), ("blocks.1",)),
    Change("vit", ("1:extra norm",), ("blocks.1.extra",)),
    Change("vit", ("wide init",), ("positions",)),
    Change("unet", ("no skip",), ("",)),
    Change("unet", ("no momentum",), ("down1.1",)),
    Change("unet", ("no norm",), ("down2",)),
    Change("unet", ("mean pool",), ("",)),
]


def summed_loss(output, targets):
    return F.cross_entropy(output.flatten(0, 1), targets.flatten(), reduction="sum")


def hasty_head(model):
    rest = [tensor for name, tensor in model.named_parameters() if not name.startswith("head")]
    return torch.optim.Adam([{"params": rest}, {"params": model.head.parameters(), "lr": 3e-3}])


def tied_rows(seed):
    """On the gate's weights, the first row's second and third expert score alike, to rounding."""
    rows = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(seed)).double()
    router = torch.from_numpy(canonical("router.weight", (4, WIDTH))).double()
    _, second, third, _ = router[(router @ rows[0]).argsort()]
    gap = second - third
    rows[0] -= gap * (gap @ rows[0]) / (gap @ gap)
    return rows.float()


def gate_of(family, edits, seed, path):
    """After one real run."""
    model, given = FAMILIES[family]
    given = given | {"model": lambda: model(set(edits)), "seed": seed, "checks": ()}
    if family == "near a tie":
        given["inputs"] = tied_rows(seed)
    if "summed loss" in edits:
        given["loss"] = summed_loss
    if "head rate" in edits:
        given["optimizer"] = hasty_head
    context = RunContext(current_hooks())
    options = sketching(resolve([given], context))
    record = whole(run(options, context).dump)
    return Gate(Baseline(path, "test", path.name, []), record, options, context, Style())


def judged(change, seed, folder):
    """The gate's result and findings. A baseline in `folder` serves each change of its model."""
    path = folder / f"{' '.join((change.family, *change.common))} {seed}.json"
    if not path.exists():
        gate = gate_of(change.family, change.common, seed, path)
        gate.measure(lambda seed: None)
        gate.update(Verdict())
    gate = gate_of(change.family, change.common + change.edits, seed, path)
    findings = gate.check(Verdict(), lambda seed: None).findings
    return gate.result, findings
