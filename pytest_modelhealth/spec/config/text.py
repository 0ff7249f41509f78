"""Reading a config's text as editors save it, and the limits that every format shares."""

from __future__ import annotations

import json
import re
from pathlib import Path

from pytest_modelhealth.errors import ModelHealthError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 200_000

TOO_DEEP = f"the config is nested more than {MAX_DEPTH} levels deep, which is the limit."

_CAUSES = (
    (r"[=:]\s*[-+]?\d+,\d", "A number takes a decimal point, not a comma."),
    (r"^\s*(//|/\*)", "This format has no such comments."),
    (r"^```", "Remove the Markdown fence."),
    (r",\s*[]}]", "Look for a comma after the last item."),
    (r"[\u2018\u2019\u201c\u201d]", "Use straight quotes in place of the curly ones."),
    (r"\u00a0", "The line holds a no-break space: use a plain one."),
)


def read_text(path: Path, name: str) -> str:
    """The file's text, with no byte-order mark and plain newlines. `name` is for messages."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ModelHealthError(f"Cannot read {name}: {error.strerror or error}.") from None
    if len(raw) > MAX_BYTES:
        raise ModelHealthError(
            f"{name} is too large: the limit for a config is {MAX_BYTES // 2**20} MiB. "
            "Keep data and weights in files of their own."
        )
    text = _decoded(raw, name).lstrip("\ufeff")
    if "\0" in text:
        raise ModelHealthError(f"{name} is a binary file. Pass the model's config, which is text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def error_at(name: str, line: int, problem: str) -> ModelHealthError:
    return ModelHealthError(f"{name}, line {line}: {problem}")


def syntax_error(text: str, name: str, line: int, problem: str) -> ModelHealthError:
    """An error that quotes the line, and gives the likely cause if it is a common one."""
    written = text.split("\n")[line - 1][:200]
    cause = next((f" {cause}" for sign, cause in _CAUSES if re.search(sign, written)), "")
    return error_at(name, line, f"{problem}.{cause}\n    {written.strip():.76}".rstrip())


def _decoded(raw: bytes, name: str) -> str:
    encoding = json.detect_encoding(raw)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        problem = f"this is not {encoding.upper()} text. Save the config as UTF-8."
        raise error_at(name, line, problem) from None
