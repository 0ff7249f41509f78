"""A prediction that changes with what must not matter: a reload, padding's length, or `inplace`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.kinds.mismatch import KIND
from pytest_modelhealth.compare.culprits import limit
from pytest_modelhealth.dump.facts import Fact, Site
from pytest_modelhealth.dump.finding import Finding

_ROUTES = {
    "reloaded": (
        "a fresh model that loads the state_dict",
        "a value that is random or learned is not in the state_dict. Use register_buffer.",
    ),
    "unpadded": (
        "a sample without its padding",
        "the padded length stands in for the sample's own, as in a mean, a flip or a thinned mask.",
    ),
    "out of place": (
        "the model with inplace=False",
        "an activation overwrites its input, which is read again later, as by a shortcut.",
    ),
}
_CANNOT_LOAD = "a buffer appears or changes its shape in training, or a hook renames keys."
# Published speech and text models let a window reach over the edge, and train well.
_WINDOWS = ("conv", "pool", "unfold", "pad", "interpolate", "fft")


@dataclass(frozen=True, kw_only=True)
class OtherPrediction(Site, Fact):
    table = "other_predictions"
    route: str  # one of _ROUTES
    change: float = 1.0  # the largest, over the prediction's RMS
    rounding: float = 0.0
    error: str | None = None  # why there was no prediction at all


class Prediction(Check):
    kind, order = KIND, 195
    summary = "A reloaded model, an unpadded sample or `inplace=False` gives another prediction."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for fact in run.facts(OtherPrediction):
            if fact.change <= limit(fact.rounding):
                continue
            route, hint = _ROUTES[fact.route]
            message = (
                f"{route} fails: {fact.error}"
                if fact.error
                else f"{route} gives another prediction, by {fact.change:.2g} of its size, "
                f"from `{fact.operation}` on"
            )
            finding = run.finding(
                KIND,
                fact.layer,
                message,
                _CANNOT_LOAD if fact.error else hint,
                step=run.indices[-1],
                location=fact.location,
                change=fact.change,
                limit=limit(fact.rounding),
                reloaded=fact.route == "reloaded",
            )
            is_usual = fact.route == "unpadded" and any(
                window in (fact.operation or "") for window in _WINDOWS
            )
            yield replace(finding, level="note") if is_usual else finding
