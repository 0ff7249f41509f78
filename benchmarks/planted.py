"""Plant each kind of bug in a Llama, a ResNet, a ViT and an LSTM, and see whether it is named.

    python benchmarks/planted.py --seeds 0 1 2

A plant is met when it gives exactly one finding, of its kind, in the layer that it changed.
Exits 0 when every plant is met and every untouched model is quiet.
"""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from pytest_modelhealth import examine

CLASSES = 10
TRANSFORMER = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}


@dataclass
class Host:
    """A healthy model, and the places in it that plants can use."""

    model: nn.Module
    options: dict
    trunk: nn.Module  # all gradients pass through its output
    hidden: tuple[nn.Module, nn.Module]  # two weight layers with a rectifier between them
    shift: nn.Module  # the last layer before that rectifier
    head: nn.Linear
    block: nn.Module  # holds the layers above, but for the trunk and the head
    scores: list[nn.Parameter] = field(default_factory=list)  # they set a softmax's or gate's input

    def path(self, module):
        return next(name for name, other in self.model.named_modules() if other is module)


def logits(output):
    return getattr(output, "logits", output).flatten(0, -2)


def class_loss(output, targets):
    return F.cross_entropy(logits(output), targets.flatten())


def text_options(ids_name, mask_name):
    mask = (torch.arange(12) < torch.tensor([[12], [9], [5], [7]])).long()
    inputs = {ids_name: torch.randint(3, 100, mask.shape) * mask, mask_name: mask}
    targets = torch.randint(100, mask.shape).masked_fill(mask == 0, -100)
    return {"inputs": inputs, "targets": targets, "causal": True, "padding_mask": mask_name}


def image_options():
    return {"inputs": torch.randn(8, 3, 32, 32), "targets": torch.randint(CLASSES, (8,))}


def linears(module):
    return [one for one in module.modules() if isinstance(one, nn.Linear)]


def llama():
    config = hf.LlamaConfig(**TRANSFORMER, vocab_size=100, num_hidden_layers=4, use_cache=False)
    model = hf.LlamaForCausalLM(config)
    block = model.model.layers[2]
    mlp, scores = block.mlp, [one.weight for one in linears(block.self_attn)[:2]]
    options = text_options("input_ids", "attention_mask")
    hidden = mlp.gate_proj, mlp.down_proj
    return Host(model, options, model.model.norm, hidden, hidden[0], model.lm_head, block, scores)


def resnet():
    config = hf.ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 48], depths=[2, 2], layer_type="basic", num_labels=10
    )
    model = hf.ResNetForImageClassification(config)
    block = model.resnet.encoder.stages[1].layers[1]
    first, second = block.layer
    hidden = first.convolution, second.convolution
    trunk, head = model.resnet.pooler, model.classifier[1]
    return Host(model, image_options(), trunk, hidden, first.normalization, head, block)


def vit():
    config = hf.ViTConfig(
        **TRANSFORMER, image_size=32, patch_size=8, num_hidden_layers=4, num_labels=CLASSES
    )
    model = hf.ViTForImageClassification(config)
    block = next(one for one in model.modules() if isinstance(one, nn.ModuleList))[2]
    layers = linears(block)
    scores, hidden = [one.weight for one in layers[:2]], (layers[-2], layers[-1])
    trunk = model.vit.layernorm
    return Host(model, image_options(), trunk, hidden, hidden[0], model.classifier, block, scores)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 32)
        layers = {"rnn": nn.LSTM(32, 64, 2, batch_first=True), "norm": nn.LayerNorm(64)}
        self.body = nn.ModuleDict(layers | {"up": nn.Linear(64, 96), "down": nn.Linear(96, 64)})
        self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, 100)

    def forward(self, ids, mask):
        x = self.body.norm(self.body.rnn(self.embed(ids))[0])
        return self.head(self.norm(x + self.body.down(F.relu(self.body.up(x)))))


def lstm():
    model, options = Tagger(), text_options("ids", "mask")
    body = model.body
    scores = [body.rnn.weight_ih_l0]
    return Host(model, options, model.norm, (body.up, body.down), body.up, model.head, body, scores)


def after(host, module, change):
    module.register_forward_hook(lambda _, inputs, output: change(output))
    return host.path(module)


def with_optimizer(host, parameters, rate):
    host.options["optimizer"] = lambda _: torch.optim.Adam(parameters, rate)


def nonfinite(host):
    return after(host, host.hidden[1], torch.log)


def no_gradient(host):
    return after(host, host.hidden[1], torch.Tensor.detach)


def unregistered(host):
    layer = host.hidden[1]
    layer.gains = [nn.Parameter(torch.ones(()))]
    return after(host, layer, lambda x: x * layer.gains[0])


def not_updated(host):
    left_out = set(host.hidden[1].parameters())
    with_optimizer(host, [p for p in host.model.parameters() if p not in left_out], 1e-3)
    return host.path(host.hidden[1])


def vanishing_gradient(host):
    return after(host, host.trunk, lambda x: x * 1e-7)


def exploding(host):
    host.hidden[1].weight.data *= 1e6
    return host.path(host.hidden[1])


def dead_units(host):
    after(host, host.shift, lambda x: x - 20)
    return host.path(host.block)


def saturated_units(host):
    if not host.scores:
        return after(host, host.trunk, lambda x: torch.tanh(100 * x))
    for weight in host.scores:
        weight.data *= 60
    return host.path(host.block)


def symmetric_init(host):
    for layer in {*host.hidden, *linears(getattr(host.block, "mlp", nn.Identity()))}:
        for parameter in layer.parameters():
            nn.init.constant_(parameter, 0.02)
    return host.path(host.block)


def collapsed_output(host):
    return after(host, host.trunk, lambda x: x[..., None].softmax(-1)[..., 0])


def batch_mixing(host):
    return after(host, host.hidden[1], lambda x: x - x.mean(0))


def causal_leak(host):
    if host.options.pop("padding_mask", None):
        return after(host, host.hidden[1], lambda x: x + x.mean(1, keepdim=True))
    return None


def padding_leak(host):
    if host.options.pop("causal", None):
        return after(host, host.hidden[1], lambda x: x + x.mean(1, keepdim=True))
    return None


def eval_nondeterminism(host):
    return after(host, host.hidden[1], lambda x: F.dropout(x, 0.1))


def loss_misuse(host):
    after(host, host.head, lambda x: x.softmax(-1))
    return "loss"


def unstable_step(host):
    with_optimizer(host, list(host.model.parameters()), 3.0)
    return "optimizer"


def initial_loss(host):
    nn.init.normal_(host.head.weight, std=3.0)
    return host.path(host.head)


HOSTS = [llama, resnet, vit, lstm]
PLANTS = [
    *(nonfinite, no_gradient, unregistered, not_updated, vanishing_gradient, exploding),
    *(dead_units, saturated_units, symmetric_init, collapsed_output, batch_mixing, causal_leak),
    *(padding_leak, eval_nondeterminism, loss_misuse, unstable_step, initial_loss),
]


def marks_of(build, plant, seed, device):
    torch.manual_seed(seed)
    host = build()
    place = plant(host) if plant else ""
    if place is None:
        return {}, ()
    found = examine(host.model, **host.options, loss=class_loss, seed=seed, device=device).findings
    if plant is None:
        return {"untouched and quiet": not found}, found
    return {
        "caught": bool(found),
        "kind right": bool(found) and found[0].kind == plant.__name__.replace("_", "-"),
        "layer right": bool(found) and f"{found[0].layer}.".startswith(f"{place}."),
        "one finding": len(found) == 1,
    }, found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--device", default="cpu")
    arguments, met, tried = parser.parse_args(), Counter(), Counter()
    for seed in arguments.seeds:
        for build in HOSTS:
            for plant in [None, *PLANTS]:
                marks, found = marks_of(build, plant, seed, arguments.device)
                tried.update(marks.keys())
                met.update(mark for mark, is_met in marks.items() if is_met)
                if not all(marks.values()):
                    got = "; ".join(f"{f.kind} in {f.layer}: {f.message}" for f in found)
                    print(f"{build.__name__}, {plant and plant.__name__}, seed {seed}: {got}")
    print(", ".join(f"{mark} {met[mark]}/{count}" for mark, count in tried.items()))
    return met != tried


if __name__ == "__main__":
    sys.exit(main())
