"""Names a set of parameters by the fewest paths that hold no other trainable one."""

from __future__ import annotations

from collections import Counter

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.names import lineage, parent_of


class Subtrees:
    def __init__(self, evidence: Evidence) -> None:
        self._sizes = Counter(path for one in evidence.trainable for path in lineage(one.name))
        self._nodes = evidence.nodes
        self._roots = set(evidence.run.models)

    def covering(self, names: list[str]) -> list[str]:
        counts = Counter(path for name in names for path in lineage(name))

        def path_for(name: str) -> str:
            above = [path for path in lineage(name) if path and path not in self._roots]
            most = max(counts[path] for path in above if counts[path] == self._sizes[path])
            if most == 1 and self._is_leaf(parent_of(name)) and self._sizes[parent_of(name)] == 1:
                return parent_of(name) or name
            return next(path for path in above if counts[path] == most)

        return list(dict.fromkeys(map(path_for, names)))

    def _is_leaf(self, path: str) -> bool:
        return path in self._nodes and self._nodes[path].is_leaf
