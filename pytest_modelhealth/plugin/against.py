"""`--modelhealth-against`: each test's baseline comes from a run at the merge base."""

from __future__ import annotations

import json
import os
import shlex
import shutil
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from difflib import SequenceMatcher
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_modelhealth.checks import GATE_KINDS
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.files import write_atomically
from pytest_modelhealth.plugin import base_side, collection, flags
from pytest_modelhealth.plugin.base_side import Past, Survey, file_of
from pytest_modelhealth.redaction import redact
from pytest_modelhealth.report.entries import ACCEPT_BY_TRAILER, NEW, NOT_COMPARED, parameters_of
from pytest_modelhealth.run.against.checkout import Checkout, scratch_folder
from pytest_modelhealth.run.against.git import TRAILER, Base
from pytest_modelhealth.run.against.lines import TouchedLines

if TYPE_CHECKING:
    from pytest_modelhealth.dump.finding import Verdict
    from pytest_modelhealth.dump.records import Record
    from pytest_modelhealth.run.gating import Baseline, Gate

_CACHED_RUNS = 16
_LAST_LINES = 20


class Against:
    """Under xdist the first worker runs the base, as no test starts until all have collected."""

    def __init__(self, config: pytest.Config, ref: str) -> None:
        self._config, self._worker = config, getattr(config, "workerinput", {})
        self._marked: set[str] = set()
        self._opened: set[str] = set()
        try:
            self.base = Base.of(ref, config.rootpath)
            self._shared = self._worker.get("modelhealth") or self._share()
            self._scratch = Path(self._shared["scratch"])
            self._checkout = Checkout(self.base, self._scratch, self._is_test)
        except ModelHealthError as error:
            raise pytest.UsageError(f"--modelhealth-against={ref}: {error}") from None

    def _share(self) -> dict[str, str]:
        """What only the controller knows."""
        config, stack = self._config, ExitStack()
        config.add_cleanup(stack.close)
        own = sorted((name, getattr(config.option, name)) for name in flags.of_project(config))
        return {"scratch": str(stack.enter_context(scratch_folder())), "options": repr(own)}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["modelhealth"] = self._shared

    def pytest_report_header(self) -> str:
        return f"modelhealth: against {self.base}"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.passed:
            self._opened.add(report.nodeid)
            items = (one for one in report.result if isinstance(one, pytest.Item))
            self._marked.update(collection.id_of(x) for x in items if collection.has_model(x))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        wanted = [collection.id_of(item) for item in session.items if collection.has_model(item)]
        is_first = self._worker.get("workerid", "gw0") == "gw0"
        if wanted and is_first and flags.runs_tests(self._config):
            self._ask(wanted).write(self._scratch / "answer")

    def remarks(self) -> list[str]:
        """For the summary: what no test that ran can tell."""
        remarks = []
        if gone := self._survey.gone():
            remarks.append(f"Marked in {self.base}, and gone now: {', '.join(gone)}")
        own = {*self._survey.wanted, *map(file_of, self._survey.wanted)}
        past = self._survey.past
        if broken := [name for name in past if "error" in past[name] and name not in own]:
            remarks.append(f"These fail there, so a new test may be one: {', '.join(broken)}")
        if unbuilt := [collection.shown(one, self._config) for one in self._checkout.unbuilt()]:
            remarks.append(f"Not compared, as both sides load one build: {', '.join(unbuilt)}")
        return remarks

    def trailer(self, item: pytest.Item) -> str:
        return f"{TRAILER} {collection.id_of(item)}"

    def baseline(self, item: pytest.Item, record: Record) -> Baseline:
        from pytest_modelhealth.run.gating import Baseline

        test = collection.id_of(item)
        self._nodes, self._former = record.header.nodes, self._former_id(test, record)
        shown = str(self.base) if self._former == test else f"{self._former} in {self.base}"
        accepted = "A commit message accepts the change." if self.base.accepts(test) else ""
        return Baseline(self._survey.baseline(self._former), test, shown, [], accepted)

    def review(
        self, item: pytest.Item, gate: Gate, verdict: Verdict, on_rerun: Callable[[int], None]
    ) -> Verdict:
        test, survey = collection.id_of(item), self._survey
        past = survey.past.get(self._former) or survey.past.get(file_of(test), {})
        status, message = NOT_COMPARED, ""
        if "models" in past:
            verdict = gate.check(verdict, on_rerun)
            status, message = gate.result["status"], gate.result["message"]
            if gate.refusal:  # without its advice, which is for a committed baseline
                message = gate.refusal.partition(". ")[0] + "."
            if self._former != test:
                message += f" It was compared with {self._former}, which is gone."
        elif test in survey.new():
            status, message = NEW, f"{self.base} has no such test."
        elif "skipped" in past:
            message = f"It is skipped in {self.base}. {past['skipped']}"
        else:
            error = past.get("error", "It was marked only after pytest had collected it.")
            message = f"It does not run in {self.base}, so nothing was compared.\n{error}"
            gate.refusal = None if self.base.accepts(test) else message
        gate.result.update({"status": status, "message": message, "trailer": self.trailer(item)})
        if gate.refusal:
            gate.refusal = f"{message}\n{self.advice(item)}"
        findings = (
            self._lines.relocated(one, self._nodes) if one.kind in GATE_KINDS else one
            for one in verdict.findings
        )
        return replace(verdict, findings=tuple(findings))

    def advice(self, item: pytest.Item) -> str:
        return f"{ACCEPT_BY_TRAILER}\n{self.trailer(item)}"

    @cached_property
    def _survey(self) -> Survey:
        answer = self._scratch / "answer"
        empty = Survey(self._config.rootpath, self._scratch, [])
        return Survey.read(answer) if answer.exists() else empty

    @cached_property
    def _lines(self) -> TouchedLines:
        return TouchedLines(self.base, self._config.rootpath, self._checkout.changed)

    def _former_id(self, test: str, record: Record) -> str:
        """A new test is a moved or renamed one if a test that is gone had its name or its model."""
        survey, new = self._survey, self._survey.new()
        gone = survey.gone() if test in new else []
        models = list(record.header.run.models.values())

        def likeness(other: str) -> tuple[bool, bool, bool, float]:
            past = survey.past.get(other, {})
            return (
                other.rpartition("::")[2] == test.rpartition("::")[2],
                past.get("parameters") == parameters_of(record),
                len(new) <= len(gone) and past.get("models") == models,
                SequenceMatcher(None, other, test).ratio(),
            )

        return max((one for one in gone if any(likeness(one)[:3])), key=likeness, default=test)

    def _ask(self, wanted: list[str]) -> Survey:
        config, cache = self._config, self._cache()
        given = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
        given += map(str, config.invocation_params.args)
        survey = Survey(config.rootpath, cache, given, wanted, self._marked, self._opened)
        with suppress(OSError, ValueError):
            survey.files, survey.past = json.loads((cache / "index").read_bytes())
        survey = self._run(survey, map(file_of, wanted))
        if survey.new():  # they may come from a file that HEAD does not collect
            changed = (file for file in self._checkout.changed if self._is_test(file))
            survey = self._run(survey, (collection.shown(file, config) for file in changed))
        lasting = {name: past for name, past in survey.past.items() if "error" not in past}
        write_atomically(cache / "index", json.dumps([survey.files, lasting]))
        return survey

    def _run(self, survey: Survey, files: Iterable[str]) -> Survey:
        """List these files at the base, and measure what is due, unless the cache has it all."""
        unlisted = {file for file in files if file not in survey.files and file not in survey.past}
        absent = {file for file in unlisted if not self.base.has(survey.root / file)}
        survey.files.update({file: [] for file in absent})
        if not (asked := sorted(unlisted - absent | set(map(file_of, survey.due())))):
            return survey
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(f"modelhealth: running the tests of {self.base}")
        survey.write(path := self._scratch / "survey")
        arguments = [*self._arguments(), f"--modelhealth-survey={path}"]
        arguments += [str(self._checkout.counterpart(survey.root / file)) for file in asked]
        try:
            output = self._checkout.python(arguments, self._config.invocation_params.dir)
        except ModelHealthError as error:
            output = str(error)
        survey = Survey.read(path)
        ending = Past(error=redact("\n".join(output.strip().splitlines()[-_LAST_LINES:])))
        for name in [*(file for file in asked if file not in survey.files), *survey.due()]:
            survey.past.setdefault(name, ending)
        return survey

    def _arguments(self) -> list[str]:
        """The flags that say how tests are found and run. The rest choose tests or report them."""
        config, there = self._config, self._checkout.counterpart
        words = ["-m", "pytest", "-p", base_side.__name__, "--modelhealth", "--tb=short", "-q"]
        words += ["--modelhealth-against=", "--show-capture=no"]
        words += ["--continue-on-collection-errors", f"--rootdir={there(config.rootpath)}"]
        if config.getoption("inifilename") and config.inipath:
            words += ["-c", str(there(config.inipath))]
        return [*words, *self._settings(), "-oaddopts=", f"-ocache_dir={self._scratch / 'cache'}"]

    def _settings(self) -> list[str]:
        config = self._config
        given = flags.command_line(config) | {"missing-device": flags.missing_device(config)}
        return [
            *(f"--modelhealth-{name}={value}" for name, value in given.items()),
            *(f"-p{name}" for name in config.getoption("plugins") if name != "no:terminal"),
            *(f"-o{setting}" for setting in config.getoption("override_ini") or ()),
            f"--import-mode={config.getoption('importmode')}",
        ]

    def _cache(self) -> Path:
        """The folder for this commit and these settings. Those that were used longest ago go."""
        config = self._config
        if not hasattr(config, "cache"):
            return self._scratch
        places = [config.rootpath, config.inipath, config.invocation_params.dir]
        settings = [*self._settings(), self._shared["options"], *places]
        folders = filter(None, (flags.folder(config, one) for one in ("dump", "tensorboard")))
        name = self._checkout.fingerprint(settings, [*flags.reports(config), *folders])
        parent = config.cache.mkdir("modelhealth")
        for old in sorted(parent.iterdir(), key=os.path.getmtime)[:-_CACHED_RUNS]:
            shutil.rmtree(old, ignore_errors=True)
        return parent / name

    def _is_test(self, path: Path) -> bool:
        globs = self._config.getini("python_files")
        return collection.is_config_test(path) or any(fnmatch(path.name, one) for one in globs)
