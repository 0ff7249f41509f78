"""Names a set of parameters by the fewest paths that hold no other trainable one."""

from __future__ import annotations

from collections import Counter

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.names import lineage


class Subtrees:
    def __init__(self, evidence: Evidence) -> None:
        self._sizes = Counter(path for one in evidence.trainable for path in lineage(one.name))
        self._roots = set(evidence.run.models)

    def covering(self, names: list[str]) -> list[str]:
        counts = Counter(path for name in names for path in lineage(name))

        def widest(name: str) -> str:
            whole = [p for p in lineage(name) if counts[p] == self._sizes[p] and p]
            return next((path for path in reversed(whole) if path not in self._roots), name)

        return list(dict.fromkeys(map(widest, names)))
