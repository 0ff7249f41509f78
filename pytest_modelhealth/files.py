"""Naming files, and writing them so that a reader sees the old content or the new, never a part."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

from pytest_modelhealth.errors import ModelHealthError

_READABLE = 80
DRAFT = re.compile(r"\.[0-9a-f]{12}\.tmp")


def file_name_of(test_id: str) -> str:
    """A name, with no extension, that is valid on every system and distinct for each id.

    The digest keeps apart ids that differ only in letter case or in what was left out, and with
    no dot before it, no name is one that Windows reserves. Baselines depend on this spelling.
    """
    digest = hashlib.sha256(test_id.encode("utf-8", "surrogatepass")).hexdigest()[:10]
    letters = unicodedata.normalize("NFKD", test_id).encode("ascii", "ignore").decode()
    words = "-".join(re.findall(r"\w+", letters.replace(".py::", "::")))
    return f"{words[-_READABLE:].lstrip('-') or 'test'}-{digest}"


def draft_beside(path: Path) -> Path:
    """A fresh name that matches DRAFT, from which one move leads to `path`."""
    return path.with_name(f".{os.urandom(6).hex()}.tmp")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path`, making its folder if needed. Text is UTF-8 with the newlines it has."""
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    draft = draft_beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        os.replace(draft, path)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def cannot_write(path: Path, error: OSError) -> ModelHealthError:
    return ModelHealthError(
        f"Cannot write {path}: {error.strerror or error}. "
        "Check that the disk has space and that the folder is writable."
    )
