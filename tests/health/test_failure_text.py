import io
import math
import re

import pytest

from pytest_modelhealth import Allow, Finding
from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.health.series import Presentation
from pytest_modelhealth.report.findings import verdict_text, waiver
from pytest_modelhealth.report.text import Style
from tests.support.handmade import with_gradients

CAUSE = Finding(
    "vanishing-gradient",
    "blocks.2.gate",
    step=0,
    message="the gradient shrinks 260,000x",
    hint="the sigmoid is saturated.",
    location="models/gpt.py:41",
    source="    return x * torch.sigmoid(self.gate(x) - 12)",
    symptoms=tuple(Finding("not-updated", f"b{i}") for i in range(9)),
)


def failure(norms, claim=lambda series: series > 1e-4, verdict=None, **style):
    presentation = Presentation(Style(**{"ascii": False, **style}))
    health = Health(with_gradients(norms).dump, verdict or Verdict(), None, presentation)
    with pytest.raises(AssertionError) as caught:
        assert claim(health.grad_norm())
    return str(caught.value).splitlines()


def test_the_table_shows_failing_rows_beside_a_passing_one():
    norms = {"blocks.0": [3.1e-9, 2.9e-9, 3e-9], "blocks.1": [8.4e-7, 8e-7, 8.1e-7]}
    norms |= {f"blocks.{i}": [0.22, 0.21, 0.21] for i in range(2, 6)}
    assert failure(norms, ascii=True) == [
        "grad_norm > 1e-04 fails for 2 of 6 layers; worst: blocks.0, 2.9e-09 at step 1",
        "",
        "  layer      step 0    step 1    step 2    1e-9        1e-4    1e+0",
        "- blocks.0   3.1e-09   2.9e-09   3.0e-09   ##           |",
        "- blocks.1   8.4e-07   8.0e-07   8.1e-07   ########     |",
        "  blocks.2   2.2e-01   2.1e-01   2.1e-01   #############|#########",
        "  3 more pass",
    ]


def test_five_hundred_layers_and_fifty_steps_stay_readable():
    norms = {f"encoder.layers.{i}": [1e-6] * 50 for i in range(500)}
    norms["encoder.layers.400"][30] = 1e-30
    headline, *lines = failure(norms)
    assert headline.endswith("500 of 500 layers; worst: encoder.layers.400, 1.0e-30 at step 30")
    assert len(lines) < 30 and max(map(len, lines)) <= 72
    assert any(line.startswith("- encoder.layers.400") and "1.0e-30" in line for line in lines)
    assert "480 more fail, 46 steps not shown; print() the series" in lines[-1]
    assert len(str(with_gradients(norms).grad_norm(step=0)).splitlines()) == 502


def test_a_long_name_is_kept_whole():
    name = "base_model.model.transformer.h.11.attn.c_attn.lora_A.default"
    lines = failure({name: [0, 0, 0], "head": [1, 1, 1]})
    assert f"- {name}" in lines and max(map(len, lines[1:])) <= 72


def test_digits_grow_until_the_value_differs_from_the_limit():
    assert "1.00002e+00 at step 0" in failure({"a": [1.00002]}, lambda series: series < 1)[0]


def test_nan_is_worse_than_inf():
    lines = failure({"a": [math.inf], "b": [math.nan], "c": [0]}, lambda series: series < 1)
    assert lines[0].endswith("worst: b, nan at step 0")


def test_a_failing_comparison_also_shows_the_findings():
    lines = failure(
        {"a": [0]}, verdict=Verdict((CAUSE,), skipped={"exploding": "too shallow"}), width=76
    )
    assert lines[lines.index("", 2) + 1 :] == [
        "vanishing-gradient in blocks.2.gate: the gradient shrinks 260,000x (step 0)",
        "  models/gpt.py:41   return x * torch.sigmoid(self.gate(x) - 12)",
        "  Likely cause: the sigmoid is saturated.",
        "  It also explains: not-updated in b0, b1, b2, b3, b4, b5 and 3 more",
        '  If intended: Allow("vanishing-gradient", "blocks.2.gate", reason="...")',
        "",
        "Not checked: exploding: too shallow",
    ]


def test_many_findings_are_capped_unless_all_are_asked_for():
    verdict = Verdict(tuple(Finding("no-gradient", f"l{i}") for i in range(500)))
    assert "492 more findings; health.findings" in verdict_text(verdict, {}, Style())
    assert "l499" in verdict_text(verdict, {}, Style(complete=True))


def test_a_table_in_a_message_keeps_its_columns():
    verdict = Verdict((Finding("drift", "a", message="it moved\nbefore   after\n1.0      2.0"),))
    assert "moved\n  before   after\n  1.0      2.0\n" in verdict_text(verdict, {}, Style())


@pytest.mark.parametrize("layer", ["", "blocks.0", 'odd"name\\'])
def test_the_waiver_can_be_pasted(layer):
    allow = eval(waiver(Finding("no-gradient", layer)), {"Allow": Allow})
    assert (allow.kind, allow.layers) == ("no-gradient", layer or "**")


def test_colour_adds_no_meaning():
    coloured = verdict_text(Verdict((CAUSE,)), {}, Style(colour=True))
    plain = verdict_text(Verdict((CAUSE,)), {}, Style())
    assert coloured != plain == re.sub(r"\x1b\[\d+m", "", coloured)


def test_names_cannot_upset_the_terminal():
    style = Style.of(io.TextIOWrapper(io.BytesIO(), "ascii"))
    text = "\n".join(failure({"größe\x1b[2J": [1e-9]}, ascii=style.ascii))
    assert text.isascii() and "\x1b" not in text
