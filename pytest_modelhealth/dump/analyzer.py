"""Questions to a recorded run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property

from pytest_modelhealth.dump.disk.folder import open_folder
from pytest_modelhealth.dump.ranks import merge
from pytest_modelhealth.dump.records import Record


class DumpAnalyzer:
    def __init__(self, summary_dir: str | os.PathLike[str], mem_limit: int | None = None) -> None:
        opened = open_folder(summary_dir)
        self._records, self.partial = opened.records, opened.partial

    @classmethod
    def _of(cls, records: Sequence[Record]) -> DumpAnalyzer:
        dump = cls.__new__(cls)
        dump._records, dump.partial = list(records), None
        return dump

    @cached_property
    def _whole(self) -> Record:
        return merge(self._records)
