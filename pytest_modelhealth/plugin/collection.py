"""Which tests have a model, what they are called, and a `*.modelhealth.*` file as one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

FIXTURE = "_modelhealth_examination"
_SUFFIXES = tuple(f".modelhealth.{extension}" for extension in ("toml", "yaml", "yml", "json"))


def is_marked(item: pytest.Item) -> bool:
    return item.get_closest_marker("model_health") is not None


def has_model(item: pytest.Item) -> bool:
    return is_marked(item) or FIXTURE in getattr(item, "fixturenames", ())


def name_beside_file(item: pytest.Item) -> str:
    """The test's id from its file's name on. xdist may add to `nodeid`, so it is not used."""
    chain = item.listchain()
    files = [index for index, node in enumerate(chain) if isinstance(node, pytest.File)]
    inside = chain[files[-1] + 1 :] if files else [item]
    return "::".join([item.path.name, *(node.name for node in inside)])


def id_of(item: pytest.Item) -> str:
    return shown(item.path, item.config) + name_beside_file(item).removeprefix(item.path.name)


def shown(path: Path, config: pytest.Config) -> str:
    return Path(os.path.relpath(path, config.rootpath)).as_posix()


def will_be_marked(collector: pytest.Collector, function: object) -> bool:
    """Whether some test that pytest is about to make of this function carries the mark."""
    own = getattr(getattr(function, "__func__", function), "pytestmark", [])
    return _holds_mark([*collector.iter_markers(), *(own if isinstance(own, list) else [own])])


def _holds_mark(marks: Iterable[Any]) -> bool:
    return any(
        mark.name == "model_health" or (mark.name == "parametrize" and _holds_mark(_of_cases(mark)))
        for mark in marks
    )


def _of_cases(parametrize: pytest.Mark) -> list[Any]:
    cases = (
        parametrize.args[1] if len(parametrize.args) > 1 else parametrize.kwargs.get("argvalues")
    )
    if not isinstance(cases, list | tuple):  # a generator can be read only once
        return []
    param = type(pytest.param())
    return [mark for case in cases if isinstance(case, param) for mark in case.marks]


def is_config_test(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


class ConfigFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        item = ConfigTest.from_parent(self, name="model_health")
        item.add_marker(pytest.mark.model_health(model=self.path))
        yield item


class ConfigTest(pytest.Item):
    def runtest(self) -> None:
        """There is no body: the mark brings the run and the checks."""

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.path.name
