"""What is left to do when a user's loop has ended."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch

from pytest_modelhealth.backends.tensors.unpacking import local
from pytest_modelhealth.backends.torch.layout import Weight
from pytest_modelhealth.backends.torch.loops.tracked import WAITING, Tracked
from pytest_modelhealth.backends.torch.probes import evaluation
from pytest_modelhealth.dump.names import lineage
from pytest_modelhealth.dump.records import Header

if TYPE_CHECKING:
    from pytest_modelhealth.backends.torch.loops.session import Session


def keep_broken_step(session: Session) -> None:
    """Some loops give up on a NaN gradient before they step. That last pass is the evidence."""
    tally = session.tally
    if not tally.backward_passes or tally.scaler:
        return
    for one in session.models.tracked:
        if one.is_listening and not one.is_updating and one.holders and _is_broken(one, tally.loss):
            member = one.holders[0]
            if (optimizer := member.optimizer()) is not None:
                one.before_update(optimizer, session.roster.number(member))
                session.close_step(member, [one])


def _is_broken(one: Tracked, loss: torch.Tensor | None) -> bool:
    tensors = [loss, *(weight.tensor.grad for weight in one.layout.weights.values())]
    dense = [local(t) for t in tensors if t is not None and t.layout == torch.strided]
    return not all(tensor.isfinite().all() for tensor in dense)


def conclude(session: Session, hook: Any, *, probe: bool) -> Any:
    """Run the last probes, and return the first model's prediction."""
    __tracebackhide__ = True
    predictions = []
    for one in session.models.tracked:
        one.recorder.weights.release()
        _note_untrained(one, session.lead)
        if not one.was_recorded:
            continue
        if not probe:
            for kind in evaluation.KINDS:
                one.layout.header.skipped.setdefault(kind, "the training code raised an error")
            continue
        if hook:
            hook.pytest_modelhealth_evaluation_start(model=one.layout.model)
        predictions.append(one.after_training())
        if hook:
            model, prediction = one.layout.model, predictions[-1]
            hook.pytest_modelhealth_evaluation_end(model=model, prediction=prediction)
    if session.models.tracked:
        _note_mistakes(session)
    if len(session.models.tracked) > 1:
        _blame_models(session.record().header)
    return predictions[0] if predictions else None


def _note_mistakes(session: Session) -> None:
    probes, models = session.record().header.probes, session.models
    cleared = {index: line for one in models.tracked for index, line in one.cleared.items()}
    for index, location in cleared.items():
        probes.setdefault("cleared", []).append({"optimizer": index, "location": location})
    for index, location in session.leftovers.places.items():
        probes.setdefault("uncleared", []).append({"optimizer": index, "location": location})
    held = session.roster.ever_held().union(*(one.parameter_ids() for one in models.tracked))
    for one in models.outsiders.with_gradient(held):
        facts = {"name": one.name, "is_training": one.is_training, "location": one.location}
        probes.setdefault("unheld", []).append(facts)


def _blame_models(header: Header) -> None:
    """With several models, a cut between them is better named by the one that it starves."""
    for facts in header.probes.get("idle", ()):
        if (cut := facts.get("cut")) and cut["layer"] == "loss":
            cut["layer"] = next(p for p in lineage(facts["parameter"]) if p in header.run.models)


def _note_untrained(one: Tracked, lead: int) -> None:
    """No recorded step speaks of these parameters, so only one check may judge them."""
    stepped = set().union(*(holder.stepped for holder in one.holders))
    groups: dict[bool, list[Weight]] = defaultdict(list)
    for weight in one.layout.weights.values():
        if weight.info.trainable and not weight.tensor_ids:
            is_forgotten = weight in one.with_gradient and id(weight.tensor) not in stepped
            groups[is_forgotten].append(weight)
            weight.info.trainable = False
        if weight.info.optimizer == WAITING:
            weight.info.optimizer = None
    for is_forgotten, weights in groups.items():
        names = [weight.info.name for weight in weights]
        facts = {"parameters": names, "has_gradient": is_forgotten, "other_steps": lead}
        one.layout.header.probes.setdefault("unstepped", []).append(facts)
