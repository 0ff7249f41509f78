"""What every command prints of a finished run."""

from __future__ import annotations

import sys
from contextlib import suppress

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.report.entries import result_of
from pytest_modelhealth.report.findings import verdict_text
from pytest_modelhealth.report.series import layer_table
from pytest_modelhealth.report.summary import describe
from pytest_modelhealth.report.text import Style, counted


def print_health(health: Health, *, complete: bool = False) -> int:
    """Print what ran, its layers and its findings. Returns the exit status."""
    style, context = Style.of(sys.stdout, complete=complete), health._context
    if health.findings:
        conclusion = style.paint(f"{counted(len(health.findings), 'finding')}.", "red")
    elif health.dump.partial:
        conclusion = style.paint(f"No verdict. {health.dump.partial}", "red")
    else:
        conclusion = style.paint("No findings.", "green")
    blocks = [
        "\n".join(style.wrap(describe(result_of(health._record, context.verdict)))),
        "\n".join(_layers(health, style)),
        verdict_text(context.verdict, context.inferred, style),
        conclusion,
    ]
    print("\n\n".join(filter(None, blocks)))
    return 1 if health.findings else 2 if health.dump.partial else 0


def _layers(health: Health, style: Style) -> list[str]:
    layers, columns = health._layers.trainable(), []
    for measure in (health.grad_norm, health.update_ratio, health.activation_rms):
        with suppress(ModelHealthError):  # a run may have no cell of this kind
            columns.append(measure(layers, step=-1)._table)
    if not columns:
        return []
    guilty = [finding.layer for finding in health.findings]
    return [f"At step {columns[0].steps[-1]}:", *layer_table(columns, guilty, style)]
