"""A `*.modelhealth.*` file as a test."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pytest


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
