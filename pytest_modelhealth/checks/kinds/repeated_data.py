"""Samples or random draws that should differ, and are the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.mistakes import MistakeCheck
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.dump.facts import Fact, read_facts
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import ACTIVATIONS
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.dump.shards import Shards

KIND = "repeated-data"
_SAME_ORDER = "in the order that it had from step {earlier:.0f} on"
_RESTART = "the DataLoader is started anew for each step, so each gets its first batch"
_REPLAY = "the resumed run is fed the batches that it was fed from step {earlier:.0f} on"
_WORDING = {
    "seeded again": (
        "a global generator is seeded again, so step {later:.0f} draws what step {earlier:.0f} did",
        "seed it once, before the loop. Give a preview or a validation a generator of its own.",
    ),
    "workers draw alike": (
        "the DataLoader's workers all draw the same random numbers",
        "each has a copy of one generator, or the same seed. Seed it in worker_init_fn from "
        "get_worker_info().seed, or draw from a global generator, which the DataLoader seeds.",
    ),
    "epochs draw alike": (
        "the DataLoader's workers draw the same random numbers in each epoch",
        "workers start afresh in each epoch. Seed them from get_worker_info().seed, not from "
        "their id or a constant.",
    ),
    "stream not shared": (
        "the DataLoader's workers all yield the same batches",
        "each worker runs the whole IterableDataset. Give each its share, by get_worker_info().",
    ),
    "same order": (
        f"the DataLoader shuffles, but the data comes {_SAME_ORDER}",
        "call sampler.set_epoch(epoch) before each epoch, and seed the loader's generator once.",
    ),
    "same shuffle": (
        f"the data is shuffled again, and comes {_SAME_ORDER}",
        "make the generator once, before the loop, or add the epoch to its seed.",
    ),
    "first batch only": (_RESTART, "make the iterator once, before the loop."),
    "may overfit one batch": (_RESTART, None),
    "resume replays": (
        _REPLAY,
        "save the position in the data with the checkpoint, or skip the batches that were used.",
    ),
    "may begin an epoch": (_REPLAY, None),
}


@dataclass(frozen=True, kw_only=True)
class RankBatches(Fact):
    """A digest of each of the first batches of a model, which are not all the same."""

    table = "rank_batches"
    digests: list[str]
    location: str | None


@dataclass(frozen=True, kw_only=True)
class RankDraws(Fact):
    """Digests of the generators that drew for the first batches."""

    table = "rank_draws"
    states: list[str]


class RepeatedData(MistakeCheck):
    kind, order, wording = KIND, 200, _WORDING
    summary = "Steps, epochs, loader workers or ranks get the same samples or random draws."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        yield from super().judge(run)
        yield from _between_ranks(run)

    def explains(self, pair: Pair) -> bool:
        follows = {"same_order", "same_shuffle", "epochs_draw_alike"} & {*pair.effect.evidence}
        return "seeded_again" in pair.cause.evidence and bool(follows)


def _between_ranks(run: Evidence) -> Iterator[Finding]:
    fed, drawn = dict[tuple[str, ...], int](), dict[str, int]()  # the first rank with each
    shards = cache(lambda: Shards(run.ranks))
    note = None
    for index, record in enumerate(run.ranks):
        batches = read_facts(record.header, RankBatches)
        firsts = [fed.setdefault(tuple(fact.digests), index) for fact in batches]
        for fact, other in zip(batches, firsts, strict=True):
            if other != index and _are_data_parallel(run, shards(), other, index):
                yield run.finding(
                    KIND,
                    "data",
                    f"{_pair(run.ranks[other], record)} get the same batches",
                    "give each rank its share of the data, as a DistributedSampler does, and add "
                    "the rank to the seed of what is drawn.",
                    location=fact.location,
                )
                return
        states = (state for fact in read_facts(record.header, RankDraws) for state in fact.states)
        other = min((drawn.setdefault(state, index) for state in states), default=index)
        if other != index and firsts == [index] * len(batches) and batches:
            message = (
                f"{_pair(run.ranks[other], record)} draw the same random numbers for their "
                "batches. If that is noise or augmentation, add the rank to the seed"
            )
            note = note or replace(run.note(KIND, "data", message), location=batches[0].location)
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
