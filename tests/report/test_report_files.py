import json
import os
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from torch import nn

from pytest_modelhealth import Finding, examine, synthetic
from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.report.entries import Entry, result_of
from pytest_modelhealth.report.github import error_commands
from pytest_modelhealth.report.html import html_report
from pytest_modelhealth.report.json_report import json_report
from pytest_modelhealth.report.markdown import markdown_report
from pytest_modelhealth.report.plot_data import plot_data
from pytest_modelhealth.report.summary import comparison_of, summary_lines
from pytest_modelhealth.report.text import Style
from tests.support.gated import Project
from tests.support.paths import ROOT

ODD = "<img src=x>|`a`[b](c)**d**@e&amp;,%0A"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def count(self, tag, style=None):
        return sum(t == tag and style in (None, a.get("class")) for t, a in self.tags)


def entry_of(layers, name="layer", nodeid="test_it.py::test_net"):
    def model():
        net = nn.Sequential()
        for index in range(layers):
            net.add_module(f"{name}{index}", nn.Linear(4, 4))
        return net

    record = whole(examine(model, inputs=synthetic.normal(4, 4), checks=()).dump)
    layer, evidence = f"{name}1", {"norm": float("nan")}
    finding = Finding("nonfinite", layer, 0, f"in {name}\n```\n{name}", name, "a.py:3", evidence)
    result, plots = result_of(record, Verdict((finding,))), plot_data(record, None, [layer])
    return Entry(nodeid, "failed", "test_it.py:1", result=result, plots=plots)


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)


def test_every_report_tells_of_the_same_finding(project, monkeypatch):
    project.update()
    project.edit("residual")
    summary = project.path / "summary.md"
    summary.write_text("earlier\n")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.path.parent))
    reports = "--modelhealth-report=out/r.MD", "--modelhealth-report=r.html", "--junitxml=r.xml"
    result = project.gate(*reports)

    (test,) = project.report()
    assert (test["nodeid"], test["outcome"]) == ("test_it.py::test_net", "failed")
    assert test["gate"]["changes"][0][:2] == ["blocks.1", "output"]
    (finding,) = test["findings"]
    line = finding["location"].removeprefix("nets.py:")
    result.stdout.fnmatch_lines([f"::error file={project.path.name}/nets.py,line={line},title=*"])

    markdown = (project.path / "out/r.MD").read_text()
    assert summary.read_text() == f"earlier\n\n{markdown}"
    html = (project.path / "r.html").read_text()
    junit = ElementTree.parse(project.path / "r.xml").find(".//failure").text
    for text in (markdown, "".join(Page(html).texts), junit):
        assert finding["layer"] in text and finding["source"] in text
        assert "--modelhealth-update" in text
    assert Page(html).count("circle", "outside") > 0
    assert all(a["d"] for _, a in Page(html).tags if a.get("class") == "band")


def test_tests_with_no_run_are_reported_too(project):
    project.write(
        """
        @model_health(model=lambda: 1 / 0)
        def test_a(): ...
        @pytest.mark.skip(reason="later")
        def test_b(): ...
        def test_c(absent): ...
        def test_d(): ...
        """
    )
    project.run("--modelhealth-report=r.html", "--modelhealth-report=r.md")
    tests = project.report()
    assert [test["outcome"] for test in tests] == ["failed", "skipped", "error", "passed"]
    assert "ZeroDivisionError" in tests[0]["error"] and tests[0]["findings"] == []
    assert "ZeroDivisionError" in (project.path / "r.md").read_text()


def test_a_report_that_cannot_be_written_is_an_error(project):
    result = project.run("--modelhealth-report=r.pdf")
    assert (result.ret, project.builds) == (pytest.ExitCode.USAGE_ERROR, 0)
    result = project.run("--modelhealth-report=nets.py/r.md")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["Cannot write *r.md*"])


def test_names_stay_text(tmp_path):
    entries = [entry_of(2, ODD, f"test[{ODD}]")]
    markdown = MarkdownIt().enable("table").render(markdown_report(entries))
    for page in (Page(html_report(entries)), Page(markdown)):
        assert page.count("img") == page.count("a") == 0
        assert f"test[{ODD}]" in page.texts
        assert any(f"{ODD}1" in text for text in page.texts)
    assert Page(markdown).count("td") == 4
    assert Page(markdown).texts.count(f"test[{ODD}]") == 2  # in the table, and as a heading

    (command,) = error_commands(entries, tmp_path, tmp_path)
    fields = command.split("::")[1].split(",")
    assert fields[:2] == ["error file=a.py", "line=3"] and fields[2].endswith("%2C%250A1")
    assert "\n" not in command


def test_json_is_strict():
    report = json.loads(json_report([entry_of(2)]), parse_constant=pytest.fail)
    assert report["version"] == 1
    assert report["tests"][0]["findings"][0]["evidence"] == {"norm": "nan"}


def keys_of(value, prefix=""):
    """The path of each key, but for those of maps whose keys are data."""
    if isinstance(value, list):
        return {key for one in value for key in keys_of(one, prefix)}
    if not isinstance(value, dict) or prefix.endswith(("skipped", "evidence", "inferred")):
        return {(prefix, type(value))} if value is not None else set()
    return {key for name, one in value.items() for key in keys_of(one, f"{prefix}.{name}")}


def test_json_keeps_every_key_and_type_of_the_released_report(project):
    project.update()
    project.edit("cut", "frozen", "residual")
    project.gate()
    today = keys_of(json.loads((project.path / "report.json").read_text()))
    error = Entry("test_it.py::test_skipped", "skipped", error="later")
    today |= keys_of(json.loads(json_report([error, entry_of(2)])))
    released = keys_of(json.loads((ROOT / "tests/samples/report-v1.json").read_text()))
    flat = [
        {(key.replace(".symptoms", "").replace(".notes", ".findings"), kind) for key, kind in keys}
        for keys in (released, today)
    ]
    assert flat[0] <= flat[1]


def test_annotations_beyond_the_tenth_are_folded_into_it(tmp_path):
    one = entry_of(2)
    one.result["findings"] *= 3
    entries = [replace(one, nodeid=f"test_{index}") for index in range(6)]
    commands = error_commands(entries, tmp_path, tmp_path)
    assert len(commands) == 10 and "title=9 more failures" in commands[-1]
    assert [command[-1] for command in commands[:6]] == list("012345")
    assert commands[-1].count(": nonfinite in layer1") == 9
    assert "more failures" not in str(error_commands(entries[:3], tmp_path, tmp_path))


def test_what_several_models_skip_for_one_reason_is_said_once():
    one = entry_of(2)
    one.result["skipped"] = {"causal-leak": "no sequence", "padding-leak": "no sequence"}
    said = "Not checked in 5 models: causal-leak, padding-leak: no sequence"
    tests = {f"test_{index}": ("passed", one.result) for index in range(5)}
    for text in ("\n".join(summary_lines(tests, [], Style())), markdown_report([one] * 5)):
        assert said in text and text.count("no sequence") == 1


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        ({}, "unchanged, by value"),
        ({"method": "bands", "renamed": 3}, "unchanged, 3 layers renamed, by bands only"),
        (
            {"outcome": "approximated", "layer": "act", "distance": 1.6e-4},
            "approximated in act (1.6e-04), by value",
        ),
        ({"outcome": "changed", "layer": "a", "status": "failed"}, "changed from a on, by value"),
        ({"outcome": "changed", "status": "accepted"}, "changed, accepted, by value"),
        ({"outcome": "", "status": "new"}, "new"),
    ],
)
def test_one_line_says_what_became_of_a_model_and_how_it_was_compared(fields, line):
    gate = {"status": "passed", "outcome": "unchanged", "method": "values", "layer": None}
    assert comparison_of({**gate, "renamed": 0, **fields}) == line


def test_markdown_fits_in_a_comment_and_says_what_it_left_out():
    markdown = markdown_report([entry_of(2)] * 2000)
    assert len(markdown) < 65_536
    assert "more tests are left out" in markdown


def test_plots_of_a_deep_model_stay_small_and_keep_the_culprit():
    plots = entry_of(1100).plots
    assert len(json.dumps(plots)) < 80_000
    assert [layer["name"] for layer in plots["layers"] if layer["guilty"]] == ["layer1"]


@pytest.mark.parametrize("layers", [5, 500])
def test_a_browser_shows_every_layer_with_nothing_to_fetch(tmp_path, layers):
    browser = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    path = tmp_path / "report.html"
    path.write_text(html_report([entry_of(layers)]), encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *flags, f"--user-data-dir={tmp_path}/user", "--dump-dom", path.as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
    assert (page.count("svg"), page.count("rect", "cell")) == (2, 3 * layers)
    assert not [tag for tag, a in page.tags if tag == "script" or {"src", "href"} & a.keys()]
