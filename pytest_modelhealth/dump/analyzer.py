"""Questions to a recorded run, with the methods of MindSpore's offline debugger."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from pytest_modelhealth.dump import arguments
from pytest_modelhealth.dump.arguments import Numbers, among
from pytest_modelhealth.dump.disk.folder import open_folder
from pytest_modelhealth.dump.evaluation import check_watchpoint
from pytest_modelhealth.dump.export import (
    Statistics,
    collect_statistics,
    export_graphs,
    write_totals,
)
from pytest_modelhealth.dump.names import parent_of
from pytest_modelhealth.dump.ranks import merge
from pytest_modelhealth.dump.records import Record, Tensor
from pytest_modelhealth.dump.views import DumpNode, DumpTensor, RankView
from pytest_modelhealth.dump.watchpoints import Hits, Watchpoint, as_watchpoints
from pytest_modelhealth.errors import ArgumentError

_Path = str | os.PathLike[str]


class DumpAnalyzer:
    """A recorded run. Opening it reads the headers; statistics and values load when asked for.

    `mem_limit` is the size, in MB, of the largest tensor whose values may be loaded. `partial`
    says what is missing if the run or one of its ranks did not finish, and is otherwise None.
    """

    _is_awaited = False  # a rank has not ended, or never began

    def __init__(self, summary_dir: _Path, mem_limit: int | None = None) -> None:
        if not isinstance(summary_dir, str | os.PathLike):
            raise ArgumentError(f"summary_dir must be a dump's folder, not {summary_dir!r:.80}.")
        if mem_limit is not None and (type(mem_limit) is not int or mem_limit < 1):
            raise ArgumentError(
                f"mem_limit={mem_limit!r:.80} is not a positive whole number of MB."
            )
        opened = open_folder(summary_dir)
        self._hold(opened.records, opened.partial, mem_limit)
        self._is_awaited = opened.is_awaited

    @classmethod
    def _of(cls, records: Sequence[Record], partial: str | None = None) -> DumpAnalyzer:
        dump = cls.__new__(cls)
        dump._hold(records, partial, None)
        return dump

    def _hold(self, records: Sequence[Record], partial: str | None, mem_limit: int | None) -> None:
        self._records, self.partial = list(records), partial
        self._views = [RankView(record, mem_limit) for record in records]

    @cached_property
    def _whole(self) -> Record:
        return merge(self._records)

    def get_ranks(self) -> list[int]:
        return [view.rank for view in self._views]

    def get_iterations(self, ranks: Numbers = None) -> list[int]:
        """The steps that any of these ranks recorded, in order."""
        return sorted({step for view in self._on(ranks) for step in view.steps()})

    def select_nodes(
        self,
        query_string: str,
        use_regex: bool = False,
        select_by: str = "node_name",
        ranks: Numbers = None,
        case_sensitive: bool = True,
        *,
        match_target: str | None = None,
    ) -> list[DumpNode]:
        """The modules and calls whose name, or with "code_stack" whose source, holds the query."""
        matches = arguments.matcher(query_string, use_regex, case_sensitive)
        by_stack = arguments.by_stack(select_by, match_target)
        return [
            view.node(name)
            for view in self._on(ranks)
            for name, node in view.record.nodes_with_flow().items()
            if any(map(matches, _places(view.node(name)) if by_stack else [name, *node.aliases]))
        ]

    def select_tensors(
        self,
        query_string: str,
        use_regex: bool = False,
        select_by: str = "node_name",
        iterations: Numbers = None,
        ranks: Numbers = None,
        slots: Numbers = None,
        case_sensitive: bool = True,
        *,
        match_target: str | None = None,
    ) -> list[DumpTensor]:
        """One tensor for each matching name, slot, iteration and rank, in dump order.

        Names look like `conv1.weight`, `conv1.weight:grad` and `conv1:output`.
        """
        matches = arguments.matcher(query_string, use_regex, case_sensitive)
        by_stack = arguments.by_stack(select_by, match_target)
        wanted_slots = arguments.numbers("slots", slots)

        def name_if_chosen(view: RankView, tensor: Tensor) -> str | None:
            if wanted_slots is not None and tensor.slot not in wanted_slots:
                return None
            if by_stack:
                return tensor.name if any(map(matches, _places(view.node_of(tensor)))) else None
            return next(filter(matches, view.names_of(tensor)), None)

        if by_stack:
            for view in self._on(ranks):
                view.record.nodes_with_flow()
        return list(self._select(name_if_chosen, iterations, ranks))

    def select_tensor_statistics(
        self, iterations: Numbers = None, ranks: Numbers = None
    ) -> Statistics:
        """Every tensor's statistics as plain data: `result[rank][iteration]` is a list of dicts."""
        return collect_statistics(self._select(lambda view, tensor: tensor.name, iterations, ranks))

    def summary_statistics(
        self, statistics: Statistics, overflow_value: float = 65500, out_path: _Path = "./"
    ) -> str:
        """Total `select_tensor_statistics()` by tensor into a CSV file, and return its path."""
        return str(write_totals(statistics, overflow_value, Path(out_path)))

    def get_input_nodes(self, node: DumpNode) -> list[DumpNode]:
        """The modules whose outputs feed the node."""
        view = _view_of(node, DumpNode)
        return [view.node(name) for name in view.graph.producers(node.name)]

    def get_output_nodes(self, node: DumpNode) -> list[DumpNode]:
        """The modules that the node's output feeds."""
        view = _view_of(node, DumpNode)
        return [view.node(name) for name in view.graph.consumers(node.name)]

    def list_affected_nodes(self, tensor: DumpTensor) -> list[DumpNode]:
        """The nodes that read the tensor: an output's consumers, else the nodes it belongs to."""
        view, about = _view_of(tensor, DumpTensor), tensor._about
        if about.role == "output":
            return self.get_output_nodes(tensor.node)
        nodes = view.record.header.nodes
        tied = (
            [parent_of(name) for name in view.names_of(about)] if about.owner not in nodes else []
        )
        return list(dict.fromkeys([tensor.node, *(view.node(n) for n in tied if n in nodes)]))

    def check_watchpoints(
        self, watchpoints: Iterable[Watchpoint], error_on_no_value: bool = False
    ) -> Hits:
        """The hits, in dump order. A check that cannot be made is a hit with an `error_code`.

        A rule that needs values which were not kept raises, and names the `keep=` to add. With
        `error_on_no_value` those tensors come back as hits with that error code instead.
        """
        hits = Hits()
        for watchpoint in as_watchpoints(watchpoints):
            hits += check_watchpoint(self, watchpoint, error_on_no_value).hits
        hits.sort(key=lambda hit: (hit.tensor.iteration, hit.tensor.rank, hit.tensor._id))
        return hits

    def export_graphs(self, output_dir: _Path | None = None) -> str:
        """Write each model's data flow as JSON and Graphviz DOT, and return the folder's path."""
        folder = Path(os.path.abspath("." if output_dir is None else output_dir))
        export_graphs(self._views[0], folder)
        return str(folder)

    def _on(self, ranks: Numbers) -> list[RankView]:
        wanted = set(among("ranks", ranks, self.get_ranks()))
        return [view for view in self._views if view.rank in wanted]

    def _select(
        self,
        name_if_chosen: Callable[[RankView, Tensor], str | None],
        iterations: Numbers = None,
        ranks: Numbers = None,
    ) -> Iterator[DumpTensor]:
        steps = among("iterations", iterations, self.get_iterations(ranks))
        chosen = []
        for view in self._on(ranks):
            names = [name_if_chosen(view, tensor) for tensor in view.record.header.tensors]
            if any(names):
                chosen.append((view, {index: name for index, name in enumerate(names) if name}))
        for step in steps:
            for view, picked in chosen:
                yield from view.tensors(picked, step)

    def __repr__(self) -> str:
        ranks, steps = map(arguments.abridged, (self.get_ranks(), self.get_iterations()))
        return (
            f"<DumpAnalyzer ranks {ranks}, iterations {steps}. {self.partial or ''}".strip() + ">"
        )


def _places(node: DumpNode) -> list[str]:
    """Each stack entry, and its file alone, so that a regex can end at the file's name."""
    files = (entry.partition("  ")[0].rpartition(":")[0] for entry in node.stack)
    return [*node.stack, *files]


def _view_of(given: DumpNode | DumpTensor, kind: type) -> RankView:
    if not isinstance(given, kind):
        method = "select_nodes" if kind is DumpNode else "select_tensors"
        raise ArgumentError(f"Expected one result of {method}(), not {given!r:.80}.")
    return given._view
