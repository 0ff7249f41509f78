"""Run every check on published architectures, which should give no finding.

    python benchmarks/architectures.py                  # shrunk from their config classes
    python benchmarks/architectures.py --match Mamba Swin --seeds 0 1 2
    python benchmarks/architectures.py --pretrained     # four full-size models, downloaded

Inputs, labels and loss are inferred. A no-gradient finding is counted apart, as confirmed, when a
plain backward pass also leaves those parameters without a gradient. Exits 0 when nothing else is
found and every model ran.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers
from architecture_list import FAMILIES, PRETRAINED, shrunk

from pytest_modelhealth import Finding, examine
from pytest_modelhealth.adapters.torch.feeding import Feed
from pytest_modelhealth.spec.options import Options

Build = Callable[[], torch.nn.Module]


def models(pretrained: bool) -> Iterator[tuple[str, Build]]:
    if pretrained:
        for name, loader in PRETRAINED.items():
            yield name, partial(getattr(transformers, loader).from_pretrained, name)
        return
    for family, members in FAMILIES.items():
        for name, settings in members.items():
            yield f"{family}/{name}", partial(shrunk, name, settings)


def never_used(model: torch.nn.Module, seed: int) -> set[str]:
    """The parameters that the same call gives no gradient, or zeros, in train and in eval mode."""
    feed = Feed(model, Options(seed=seed), "cpu", {})
    for tensor in model.parameters():  # so that no zero-initialised factor hides a gradient
        tensor.data += 0.01 * torch.randn_like(tensor)
    for training in (True, False):
        batch = feed.batch(0)
        feed.loss(feed.forward(model.train(training), batch), batch).backward()
    return {
        name
        for name, tensor in model.named_parameters(remove_duplicate=False)
        if tensor.requires_grad and (tensor.grad is None or not tensor.grad.any())
    }


def is_confirmed(finding: Finding, unused: set[str]) -> bool:
    under = any(f"{name}.".startswith(f"{finding.layer}.") for name in unused)
    return finding.kind == "no-gradient" and under


def sweep_one(name: str, build: Build, seed: int, device: str) -> str:
    """Print what was found, and return the model's verdict."""
    try:
        findings = examine(build, seed=seed, device=device).findings
    except Exception as error:  # one crash must not end the sweep
        print(f"{name} (seed {seed}): raised {error!r:.300}", flush=True)
        return "raised"
    unused = never_used(build(), seed) if any(f.kind == "no-gradient" for f in findings) else set()
    for finding in findings:
        label = "confirmed" if is_confirmed(finding, unused) else "ALARM"
        found = f"{finding.kind} in {finding.layer!r}: {finding.message}"
        print(f"{name} (seed {seed}): {label} {found}", flush=True)
    if not all(is_confirmed(finding, unused) for finding in findings):
        return "alarmed"
    return "with confirmed unused parameters" if findings else "quiet"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", nargs="+", default=[""], help="parts of a family or class name")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--pretrained", action="store_true", help="the full-size models instead")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    chosen = [
        (name, build)
        for name, build in models(args.pretrained)
        if any(part.lower() in name.lower() for part in args.match)
    ]
    if not chosen:
        parser.error(f"no model matches {' or '.join(args.match)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    verdicts = Counter(
        sweep_one(*model, seed, args.device) for model in chosen for seed in args.seeds
    )
    totals = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"{len(chosen)} models, {verdicts.total()} runs: {totals}")
    return 1 if verdicts["alarmed"] or verdicts["raised"] else 0


if __name__ == "__main__":
    sys.exit(main())
