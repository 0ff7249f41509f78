"""The manual's Python runs as it stands, and its links and sample output are real."""

import re

import pytest

from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {"thinc": "thinc", "model_type": "transformers"}


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


SNIPPETS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES[1:]
    for number, code in enumerate(blocks(page, "python"))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs(code, pytester):
    for word, module in NEEDS.items():
        if word in code:
            pytest.importorskip(module)
    if "def test_" not in code:
        exec(compile(code, "snippet.py", "exec"), {"__name__": "snippet"})
        return
    pytester.makepyfile(test_snippet=code)
    outcomes = pytester.runpytest().parseoutcomes()
    assert outcomes.get("passed") and not {"failed", "errors"} & set(outcomes)


def test_the_readme_shows_a_real_test_and_its_real_failure(pytester, monkeypatch):
    (code,), (shown,) = blocks(PAGES[0], "python"), blocks(PAGES[0], "text")
    assert code in (ROOT / "examples/broken_gpt.py").read_text(encoding="utf-8")
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    printed = pytester.runpytest_subprocess("examples/broken_gpt.py", "-p", "no:cacheprovider")

    def wording(text):  # the digits may differ on another processor or release of torch
        return re.sub(r"[\d█-▏\s]+", " ", text)

    assert wording(shown) in wording(printed.stdout.str())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
