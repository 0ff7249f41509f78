"""Runs the probes that a run's checks call for, and enters in its header what they saw."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pytest_modelhealth.checks.check import Evaluation, Probe
from pytest_modelhealth.checks.registry import all_checks
from pytest_modelhealth.compare.adapter import Adapter, CannotProbe
from pytest_modelhealth.dump.facts import F, Fact, write_facts
from pytest_modelhealth.dump.records import Header
from pytest_modelhealth.errors import ModelHealthError, first_line


class ProbeLog:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.seed = header.run.seed or 0
        header.measured = header.measured or []

    def wants(self, *kinds: str) -> bool:
        checks = self.header.run.checks
        return checks is None or any(kind in checks for kind in kinds)

    def is_waived(self, kind: str) -> bool:
        """In any layer."""
        return any(waiver["kind"] == kind for waiver in self.header.run.allow)

    def note(self, cls: type[F], facts: Iterable[F]) -> None:
        write_facts(self.header, cls, *facts)

    def skip(self, reason: str, *kinds: str) -> None:
        for kind in kinds:
            self.header.skipped.setdefault(kind, reason)
        self.header.revision += 1

    @contextmanager
    def measuring(self, *kinds: str) -> Iterator[None]:
        """A probe that fails never fails the run: its kinds are skipped, with the reason."""
        try:
            yield
        except ModelHealthError:
            raise
        except CannotProbe as reason:
            self.skip(str(reason), *kinds)
        except Exception as error:
            self.skip(self.explain(error), *kinds)

    @staticmethod
    def explain(error: Exception) -> str:
        """For an error that no probe foresaw. The project's tests make this raise."""
        return f"its probe raised {describe(error)}"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error):.160}"


class Probes:
    """The probes of one model, which are the same in every framework."""

    def __init__(self, log: ProbeLog) -> None:
        self._log = log
        classes = (check.probe for check in all_checks() if check.probe and log.wants(check.kind))
        self._probes = [cls(is_waived=log.is_waived(cls.kind)) for cls in dict.fromkeys(classes)]

    @property
    def kinds(self) -> list[str]:
        return [probe.kind for probe in self._probes]

    def at_start(self, part: Adapter) -> None:
        for probe in self._probes:
            with self._log.measuring(probe.kind):
                self._enter(probe, probe.at_start(part))

    def at_end(self, part: Adapter) -> Evaluation:
        trained = Evaluation(part)
        for probe in self._probes:
            with self._log.measuring(probe.kind):
                self._enter(probe, probe.at_end(trained))
                self._log.note(probe.gives, ())
        return trained

    def _enter(self, probe: Probe, facts: Iterable[Fact]) -> None:
        for fact in facts:
            self._log.note(probe.gives, [fact])
