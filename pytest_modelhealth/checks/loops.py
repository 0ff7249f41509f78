"""Mistakes that only a user's own loop can make."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_modelhealth.checks import idle, updates
from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import common_ancestor

KIND = updates.KIND


def not_updated(evidence: Evidence) -> Iterator[Finding]:
    cleared = list(_cleared(evidence))
    yield from cleared
    for found in updates.not_updated(evidence):
        if not (cleared and found.evidence.get("rounded")):
            yield found
    yield from _unstepped(evidence)
    yield from _unheld(evidence)


def uncleared(evidence: Evidence) -> Iterator[Finding]:
    for facts in evidence.probes("uncleared"):
        yield evidence.finding(
            "exploding",
            "optimizer",
            "each step's gradients are added to those of all earlier steps",
            "the loop never calls this optimizer's zero_grad().",
            step=evidence.indices[:2][-1],
            location=facts["location"],
            optimizer=facts["optimizer"],
        )


def no_gradient(evidence: Evidence) -> Iterator[Finding]:
    """With no backward pass at all, no layer is to blame."""
    has_gradients = any(evidence.was_measured(one.name, "grad") for one in evidence.trainable)
    if has_gradients or any(step.losses for step in evidence.early) or not evidence.trainable:
        yield from idle.check(evidence)
        return
    yield evidence.finding(
        idle.KIND,
        "loss",
        "the optimizer steps, but no backward pass comes before it",
        "the loop does not call loss.backward().",
        location=next((facts["location"] for facts in evidence.probes("cleared")), None),
        parameters=len(evidence.trainable),
    )


def _cleared(evidence: Evidence) -> Iterator[Finding]:
    for facts in evidence.probes("cleared"):
        held = [one for one in evidence.trainable if one.optimizer == facts["optimizer"]]
        if any(evidence.ever_nonzero(one.name, "grad") for one in held):
            yield evidence.finding(
                KIND,
                "optimizer",
                "backward() leaves gradients, but they are gone by the time of each step",
                "zero_grad() comes between backward() and step().",
                location=facts["location"],
                parameters=len(held),
            )


def _unstepped(evidence: Evidence) -> Iterator[Finding]:
    for facts in evidence.probes("unstepped"):
        names = facts["parameters"]
        layer = common_ancestor(names)
        if facts["has_gradient"]:
            yield evidence.finding(
                KIND,
                layer or "optimizer",
                f"{len(names)} parameters have gradients, but their optimizer never steps, "
                f"while another makes {facts['other_steps']} steps",
                "the loop does not call that optimizer's step().",
                parameters=len(names),
            )
        else:
            yield skip(KIND, f"no recorded step trains {layer or names[0]}")


def _unheld(evidence: Evidence) -> Iterator[Finding]:
    """A fixed feature extractor that nobody froze is healthy, and is run in eval mode."""
    for facts in evidence.probes("unheld"):
        yield Finding(
            KIND,
            facts["name"],
            evidence.indices[0],
            "this module, outside the recorded models, has gradients but no optimizer holds it",
            "it was left out of the optimizer. To freeze it, use requires_grad_(False).",
            facts["location"],
            level="finding" if facts["is_training"] else "note",
        )
