"""What each loss function was given, and what it would give for a model that knows nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from pytest_modelhealth.adapters.torch.probes.calls import Op, Stack, TensorMap
from pytest_modelhealth.adapters.torch.probes.flow import Flow
from pytest_modelhealth.checks.kinds.loss_misuse import problem_of
from pytest_modelhealth.dump.facts import BoundedCall, LossCall

DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
MOST_ROWS = 256
MOST_ALIKE = 32
_LABELS_OF = {"gather": (2, "index"), "take_along_dim": (1, "indices"), "one_hot": (0, "input")}


class Losses:
    def __init__(self, stack: Stack, flow: Flow) -> None:
        self._stack, self._flow = stack, flow
        self.results: dict[int, LossCall] = {}  # by the number of the call
        self.wanted: set[int] = set()  # calls to keep whatever they show
        self.targets: list[
            tuple[torch.Tensor, int | None]
        ] = []  # each with the value that is ignored
        self._sorts: set[object] = set()
        self._count = 0
        self._reshaped_from: TensorMap[list[int]] = TensorMap()

    def note_reshape(self, source: torch.Tensor, result: torch.Tensor) -> None:
        if not source.is_nested:
            self._reshaped_from.set(result, list(source.shape))

    def handlers(self) -> dict[str, Callable[[Op], None]]:
        return {
            **dict.fromkeys(DISTANCES, self._distance),
            "cross_entropy": self._classes,
            "nll_loss": self._classes,
            "binary_cross_entropy": self._binary,
            "binary_cross_entropy_with_logits": self._binary,
            "kl_div": self._log_probabilities,
            "ctc_loss": self._log_probabilities,
            "log_softmax": self._hand_written_softmax,
            "logsumexp": self._hand_written_softmax,
            **dict.fromkeys(_LABELS_OF, self._hand_written_pick),
            "getitem": self._hand_written_index,
            "sub": self._hand_written_distance,
            "mul": self._hand_written_product,
        }

    def _note(self, op: Op, given: torch.Tensor, **facts: Any) -> None:
        tag, squashes = self._flow.tag(given), []
        squash = tag.squash
        while squash:
            function, layer, location, squash = squash
            squashes.append(BoundedCall(function=function, layer=layer, location=location))
        call = LossCall(
            function=op.name,
            layer=self._stack.path,
            location=self._stack.location(),
            sources=sorted(tag.sources),
            squashes=squashes,
            **facts,
        )
        # Of a loss with a term for each position, only what adds to the story is kept.
        sort = call.location, tuple(call.sources), problem_of(call), (call.over_chance or 0) > 2
        if self._count < MOST_ALIKE or self._count in self.wanted or sort not in self._sorts:
            self._sorts.add(sort)
            self.results[self._count] = call
        self._count += 1

    def _note_target(self, target: Any, ignored: int | None = None) -> None:
        if isinstance(target, torch.Tensor) and len(self.targets) < MOST_ALIKE:
            self.targets.append((target.detach().clone(), ignored))

    def _hand_written_pick(self, op: Op) -> None:
        if self._in_loss():
            position, name = _LABELS_OF[op.name]
            self._note_target(op.arg(position, name))

    def _hand_written_index(self, op: Op) -> None:
        """As in log_probabilities[rows, labels]."""
        if self._in_loss() and op.args[0].requires_grad and isinstance(op.args[1], tuple):
            self._note_target(op.args[1][-1])

    def _pair(self, op: Op) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The prediction and the target, if this call trains the model."""
        given, target = op.arg(0, "input"), op.arg(1, "target")
        if given.requires_grad and given.numel():
            return given, target
        if target.requires_grad and "cross_entropy" in op.name:
            self._note(op, target, swapped=True)
        return None

    def _classes(self, op: Op) -> None:
        if (pair := self._pair(op)) is None or pair[0].ndim < 2:
            return
        given, target = pair
        classes = given.shape[1]
        scores = given.detach().movedim(1, -1).reshape(-1, classes)
        facts: dict[str, Any] = {"classes": classes, "chance": math.log(classes)}
        if source := self._reshaped_from.get(given):
            facts["reshaped"] = [source, list(given.shape)]
        if target.is_floating_point():
            labels = target.detach().movedim(1, -1).reshape(-1, classes)
            rows = torch.arange(len(scores), device=scores.device)
            facts["target_sum_error"] = float((labels.sum(-1) - 1).abs().max())
            facts["target_last_axis_error"] = float((target.detach().sum(-1) - 1).abs().max())
            facts["chance"] *= max(1.0, float(labels.sum(-1).mean()))
        else:
            labels, ignored = target.reshape(-1).long(), op.kwargs.get("ignore_index", -100)
            rows = (labels != ignored).nonzero()[:, 0]
            self._note_target(target, ignored)
        if len(rows):
            rows = rows[:: (len(rows) // MOST_ROWS) | 1]
            scores, labels = scores[rows].float(), labels[rows]
            function = F.cross_entropy if op.name == "cross_entropy" else F.nll_loss
            facts |= {"value": float(function(scores, labels)), "rows": len(rows)}
            if not labels.is_floating_point():
                handicaps = scores.mean(-1) - scores.gather(1, labels[:, None])[:, 0]
                facts["handicap"] = float(
                    handicaps.mean() / scores[:16].std(-1, correction=0).mean()
                )
            self._note(op, given, **facts, **_normalisation(scores), **_reduction(op))

    def _binary(self, op: Op) -> None:
        if (pair := self._pair(op)) is not None and pair[0].shape == pair[1].shape:
            scores, labels = (tensor.detach().float() for tensor in pair)
            logits = scores if op.name.endswith("logits") else scores.logit(1e-30)
            value = F.binary_cross_entropy_with_logits(logits.clamp(-100, 100), labels)
            facts = {"value": float(value), "chance": math.log(2), "rows": labels.numel()}
            self._note(
                op,
                pair[0],
                **facts,
                **_reduction(op),
                targets=torch.stack(labels.aminmax()).tolist(),
            )

    def _log_probabilities(self, op: Op) -> None:
        given = op.arg(0, "input" if op.name == "kl_div" else "log_probs")
        if given.requires_grad and given.ndim and given.numel():
            facts = _normalisation(given.detach().reshape(-1, given.shape[-1])[:MOST_ROWS].float())
            if op.name == "kl_div":  # it has no class axis of its own
                del facts["log_sum_error"]
            self._note(op, given, **facts)

    def _hand_written_softmax(self, op: Op) -> None:
        given = op.arg(0, "input")
        if self._in_loss() and given.requires_grad:
            self._note(op, given)

    def _distance(self, op: Op) -> None:
        first, second = op.arg(0, "input"), op.arg(1, "target")  # either order is right
        given, target = (first, second) if first.requires_grad else (second, first)
        if given.requires_grad and given.numel():
            self._compare(op, given, target)

    def _hand_written_distance(self, op: Op) -> None:
        if (pair := self._prediction_and_target(op)) is None:
            return
        # A model that computes its own loss takes the targets as an argument.
        frames = self._stack.frames
        is_argument = bool(frames) and any(pair[1] is one for one in frames[0].arguments)
        if self._in_loss() or (is_argument and _is_outer_table(*pair)):
            self._compare(op, *pair)

    def _hand_written_product(self, op: Op) -> None:
        pair = self._prediction_and_target(op) if self._in_loss() else None
        if pair and _is_outer_table(*pair) and pair[0].ndim != pair[1].ndim:
            self._compare(op, *pair)

    def _in_loss(self) -> bool:
        return not self._stack.frames and not self._stack.foreign

    def _prediction_and_target(self, op: Op) -> tuple[torch.Tensor, torch.Tensor] | None:
        first, second = op.arg(0, "input"), op.arg(1, "other")
        if not isinstance(first, torch.Tensor) or not isinstance(second, torch.Tensor):
            return None
        given, target = (first, second) if first.requires_grad else (second, first)
        is_pair = given.requires_grad and self._flow.tag(given).sources and not target.requires_grad
        return (given, target) if is_pair and not self._flow.tag(target).sources else None

    def _compare(self, op: Op, given: torch.Tensor, target: torch.Tensor) -> None:
        # Writing both new axes out, as in a[:, None] - b[None], asks for the table on purpose.
        if _is_outer_table(given, target) and (op.name in DISTANCES or given.ndim != target.ndim):
            self._note(op, given, broadcast=[list(given.shape), list(target.shape)])
        elif given.shape == target.shape and given.numel() > 1 and not given.is_complex():
            self._note_target(target if target.ndim > 1 else None)
            prediction, wanted = given.detach().float(), target.detach().float()
            error, size = (prediction - wanted).square().mean(), wanted.square().mean()
            self._note(op, given, value=float(error), target_square=float(size), rows=given.numel())


def _is_outer_table(given: torch.Tensor, target: torch.Tensor) -> bool:
    """Two tensors of one size whose broadcast pairs each value with other samples' values."""
    if given.numel() != target.numel() or given.shape == target.shape:
        return False
    sizes = zip(reversed(given.shape), reversed(target.shape), strict=False)
    if any(a != b and 1 not in (a, b) for a, b in sizes):
        return False
    return math.prod(torch.broadcast_shapes(given.shape, target.shape)) > given.numel()


def _normalisation(rows: torch.Tensor) -> dict[str, float]:
    """How far rows of scores are from probabilities, and from log-probabilities."""
    low, high = rows.aminmax()
    sums, log_sums = rows.sum(-1) - 1, rows[:16].logsumexp(-1)
    values = torch.stack([low, high, sums.abs().max(), log_sums.abs().max()]).tolist()
    return dict(zip(("min", "max", "sum_error", "log_sum_error"), values, strict=True))


def _reduction(op: Op) -> dict[str, bool]:
    return {"reduced": op.kwargs.get("reduction", "mean") != "none"}
