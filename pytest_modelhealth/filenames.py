"""File names for test ids."""

from __future__ import annotations

import hashlib
import re
import unicodedata

_READABLE = 80


def file_name_of(test_id: str) -> str:
    """A name, with no extension, that is valid on every system and distinct for each id.

    The digest keeps apart ids that differ only in letter case or in what was left out, and with
    no dot before it, no name is one that Windows reserves. Baselines depend on this spelling.
    """
    digest = hashlib.sha256(test_id.encode("utf-8", "surrogatepass")).hexdigest()[:10]
    letters = unicodedata.normalize("NFKD", test_id).encode("ascii", "ignore").decode()
    words = "-".join(re.findall(r"\w+", letters.replace(".py::", "::")))
    return f"{words[-_READABLE:].lstrip('-') or 'test'}-{digest}"
