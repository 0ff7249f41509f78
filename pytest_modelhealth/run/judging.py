"""From a record to a verdict. It needs no framework, so a saved dump is judged the same way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.kinds.mismatch.declared import Compared
from pytest_modelhealth.checks.verdict import describe_waivers, verdict_of
from pytest_modelhealth.checks.watch import watch_findings
from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.facts import read_facts
from pytest_modelhealth.dump.finding import Finding, Verdict
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.dump.records import Header, Record, Run
from pytest_modelhealth.dump.storage import FolderStore
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.spec.options import Options

if TYPE_CHECKING:  # the process of a training command has no pluggy
    from pytest_modelhealth.run.hooks import Hooks


def open_record(options: Options, folder: Path | None) -> Record:
    run = Run(
        requested_device=options.device,
        precision=options.precision or "fp32",
        seed=options.seed,
        checks=None if options.checks is None else list(options.checks),
        allow=describe_waivers(options.allow, Header()),  # their layers are known only at the end
    )
    return Record(Header(run, measured=[]), None if folder is None else FolderStore(folder))


def close_record(record: Record, options: Options, *, saved: bool) -> None:
    if saved:
        record.nodes_with_flow()
    record.header.run.allow = describe_waivers(options.allow, record.header)
    record.store.finish(record.header)


def judge(dump: DumpAnalyzer, hook: Hooks, watch: Iterable[Any] = ()) -> Verdict:
    __tracebackhide__ = True
    record = whole(dump)
    if not record.store.steps():
        raise ModelHealthError(
            "No optimizer step was recorded, so there is nothing to judge. "
            "Check that the code trains, and that it reaches the steps asked for."
        )
    results = hook.check(dump)
    for result in results:
        if not isinstance(result, Finding):
            raise ModelHealthError(
                f"A pytest_modelhealth_check gave {result!r:.80}. It must give Finding objects."
            )
    return verdict_of([*results, *watch_findings(dump, watch)], Evidence(record))


def conclude(
    dump: DumpAnalyzer, options: Options, hook: Hooks, predict: Callable[[], Any] | None = None
) -> Health:
    __tracebackhide__ = True
    verdict = judge(dump, hook, options.watch)
    # A finding fails the test anyway, and is the better explanation.
    if not verdict.findings:
        _require_comparisons(options, whole(dump).header)
    declared = {one.kind for one in options.compare}
    for kind in () if verdict.findings else options.checks or ():
        if kind in verdict.skipped and kind not in declared:
            raise ModelHealthError(
                f"The check {kind!r} was asked for by name and cannot run: {verdict.skipped[kind]}."
            )
    health = Health(dump, hook.review(dump, verdict), predict, hook.presentation)
    hook.run_end(health)
    return health


def _require_comparisons(options: Options, header: Header) -> None:
    facts = read_facts(header, Compared)
    for fact in (one for one in facts if one.obstacle):
        raise ModelHealthError(f"{fact.comparison} cannot run: {fact.obstacle}.")
    made = Counter(fact.comparison for fact in facts)
    wanted = [*options.comparisons(), *options.comparisons(of_training=True)]
    for comparison in Counter(map(str, wanted)) - made:
        raise ModelHealthError(
            f"{comparison} was not made: it needs a call of a torch.nn.Module. Pass one as model=, "
            "or as train= code that calls one and lets errors through."
        )
