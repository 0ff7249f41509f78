"""Small building blocks for models with a planted fault."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, CLASSES, BATCH, LENGTH, VOCAB = 32, 4, 16, 9, 40


class Apply(nn.Module):
    """A layer whose forward is `function(x)`, or `function(x, self)` if it has parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.has_parts = function, bool(parts)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(*inputs, self) if self.has_parts else self.function(*inputs)


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def dense(inputs=WIDTH, outputs=WIDTH, **init):
    layer = nn.Linear(inputs, outputs)
    if "std" in init:
        nn.init.normal_(layer.weight, std=init["std"])
    if "weight" in init:
        nn.init.constant_(layer.weight, init["weight"])
    if "bias" in init:
        nn.init.constant_(layer.bias, init["bias"])
    return layer


def residual(branch):
    return Apply(lambda x, m: x + m.branch(x), branch=branch)


def classifier(*, head=None, **layers):
    """Options for a stem, the given layers and a head, on vectors with class labels."""
    return {
        "model": chain(stem=dense(12), **layers, head=head or dense(outputs=CLASSES)),
        "inputs": torch.randn(BATCH, 12),
        "targets": torch.randint(CLASSES, (BATCH,)),
        "loss": F.cross_entropy,
    }


def regressor(**layers):
    head = dense(outputs=1)
    return classifier(head=head, **layers) | {"targets": torch.randn(BATCH, 1), "loss": F.mse_loss}


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def language_model(**layers):
    text = torch.randint(VOCAB, (5, LENGTH + 1))
    model = chain(embed=nn.Embedding(VOCAB, WIDTH), **layers, head=dense(outputs=VOCAB))
    options = {"inputs": text[:, :-1], "targets": text[:, 1:], "loss": token_loss}
    return {"model": model, "causal": True, **options}


def padded(encoder, **layers):
    """`encoder(x, mask)` pools a padded batch into one vector a sample."""
    mask = (torch.arange(LENGTH) < torch.tensor([5, 9, 3, 7, 4, 8])[:, None]).long()
    model = Apply(
        lambda ids, mask, m: m.head(m.encoder(m.embed(ids), mask)),
        embed=nn.Embedding(VOCAB, WIDTH),
        encoder=Apply(encoder, **layers),
        head=dense(outputs=CLASSES),
    )
    inputs = torch.randint(1, VOCAB, mask.shape) * mask, mask
    options = {"targets": torch.randint(CLASSES, (6,)), "loss": F.cross_entropy}
    return {"model": model, "inputs": inputs, "padding_mask": 1, **options}
