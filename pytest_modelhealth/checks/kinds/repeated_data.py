"""Samples or random draws that should differ, and are the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.facts import DataFact, Fact, read_facts
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import ACTIVATIONS
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.dump.shards import Shards

KIND = "repeated-data"
_CAUSES = {
    "seed": (
        "{by}'s global generator is seeded again, so this step draws what step {earlier} drew",
        "seed it once, before the loop. Give a preview or a validation a generator of its own.",
    ),
    "workers": (
        "the DataLoader's workers all draw the same random numbers from {by}",
        "each worker gets a copy of it. Seed it in worker_init_fn from get_worker_info().seed, "
        "or draw from torch's global generator, which the DataLoader seeds.",
    ),
    "epochs": (
        "the DataLoader's workers draw the same random numbers from {by} in each epoch",
        "workers start afresh in each epoch. Seed them from get_worker_info().seed, not from "
        "their id or a constant.",
    ),
    "stream": (
        "the DataLoader's workers all yield the same batches",
        "each worker runs the whole IterableDataset. Give each its share, by get_worker_info().",
    ),
    "order": (
        "the DataLoader shuffles, but gives the order that it gave from step {earlier} on",
        "call sampler.set_epoch(epoch) before each epoch, and seed the loader's generator once.",
    ),
    "shuffle": (
        "the data is shuffled again, and comes in the order that it had from step {earlier} on",
        "make the generator once, before the loop, or add the epoch to its seed.",
    ),
    "restart": (
        "the DataLoader is started anew for each step, so each gets its first batch",
        "make the iterator once, before the loop.",
    ),
    "resume": (
        "the resumed run is fed the batches that it was fed from step {earlier} on",
        "save the position in the data with the checkpoint, or skip the batches that were used.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class Repeat(DataFact):
    table = "repeats"
    cause: str  # a key of `_CAUSES`
    by: str | None = None  # the generator
    earlier: int | None = None  # the step that is repeated


@dataclass(frozen=True, kw_only=True)
class RankBatches(DataFact):
    """A digest of each of the first batches of a model, which are not all the same."""

    table = "rank_batches"
    digests: list[str]


@dataclass(frozen=True, kw_only=True)
class RankDraws(Fact):
    """Digests of the generators that drew for the first batches."""

    table = "rank_draws"
    states: list[str]


class RepeatedData(Check):
    kind, order = KIND, 200
    summary = "Steps, epochs, loader workers or ranks get the same samples or random draws."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        repeats = run.facts(Repeat)
        if any(one.cause == "seed" for one in repeats):  # the others follow from it
            repeats = [one for one in repeats if one.cause not in ("order", "shuffle", "epochs")]
        for one in repeats:
            message, hint = _CAUSES[one.cause]
            message = message.format(by=one.by, earlier=one.earlier)
            if one.cause == "restart":  # a loop that is cut short may be overfitting one batch
                source = run.header.sources.get(one.location or "", "")
                one = replace(one, is_certain="next(iter(" in source)
            yield one.finding(KIND, message, hint)
        yield from _between_ranks(run)


def _between_ranks(run: Evidence) -> Iterator[Finding]:
    fed, drawn = dict[tuple[str, ...], int](), dict[str, int]()  # the first rank with each
    shards = cache(lambda: Shards(run.ranks))
    note = None
    for index, record in enumerate(run.ranks):
        batches = read_facts(record.header, RankBatches)
        firsts = [fed.setdefault(tuple(fact.digests), index) for fact in batches]
        for fact, other in zip(batches, firsts, strict=True):
            if other != index and _are_data_parallel(run, shards(), other, index):
                yield fact.finding(
                    KIND,
                    f"{_pair(run.ranks[other], record)} get the same batches",
                    "give each rank its share of the data, as a DistributedSampler does, and add "
                    "the rank to the seed of what is drawn.",
                )
                return
        states = (state for fact in read_facts(record.header, RankDraws) for state in fact.states)
        other = min((drawn.setdefault(state, index) for state in states), default=index)
        if other != index and firsts == [index] * len(batches) and batches:
            message = (
                f"{_pair(run.ranks[other], record)} draw the same random numbers for their "
                "batches. If that is noise or augmentation, add the rank to the seed"
            )
            note = note or replace(batches[0], is_certain=False).finding(KIND, message, "")
    yield from filter(None, [note])


def _pair(first: Record, second: Record) -> str:
    return f"ranks {first.header.run.rank} and {second.header.run.rank}"


def _are_data_parallel(run: Evidence, shards: Shards, first: int, second: int) -> bool:
    """Ranks that hold different parts of a model rightly share a batch, unless FSDP made them."""
    if any(
        one.split_over or one.summed_over for one in run.header.tensors if one.role in ACTIVATIONS
    ):
        return False
    weights = shards.ids_of(list(run.header.parameters), "weight")
    weights = weights[weights >= 0]
    if (shards.firsts[first, weights] == shards.firsts[second, weights]).all():
        return True
    is_fsdp = any(one.flattened for one in run.header.parameters.values()) or any(
        name.endswith(".FSDPModule") for node in run.nodes.values() for name in node.classes
    )
    return is_fsdp and not shards.split_by_hand and len(set(shards.batches)) == 1
