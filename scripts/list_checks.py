"""Writes the table at the top of docs/checks.md from the registry of checks."""

import re
from pathlib import Path

from pytest_modelhealth.checks.registry import all_checks
from pytest_modelhealth.files import write_atomically

PAGE = Path(__file__).parents[1] / "docs" / "checks.md"


def with_table(page: str) -> str:
    rows = [f"| [`{one.kind}`](#{one.kind}) | {one.summary} |\n" for one in all_checks()]
    table = "".join(["| Kind | What it means |\n| --- | --- |\n", *rows])
    return re.sub(r"^\| Kind \|.*\n(?:\|.*\n)+", lambda _: table, page, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    write_atomically(PAGE, with_table(PAGE.read_text(encoding="utf-8")))
