"""The user's own source line behind what is running now."""

from __future__ import annotations

import linecache
import os
import sys
from functools import lru_cache
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FrameType

from pytest_modelhealth.dump.records import Header, Node
from pytest_modelhealth.errors import add_note
from pytest_modelhealth.redaction import redact

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_FRAMEWORKS = ("torch", "thinc")
_boundaries: set[str] = set()


def starts_user_code(filename: str) -> None:
    """Mark a file of ours that calls the model: frames beyond it belong to the test, not to it."""
    _boundaries.add(filename)


@lru_cache(maxsize=4096)
def _is_users(filename: str) -> bool:
    folders = [
        path for name in _FRAMEWORKS for path in getattr(sys.modules.get(name), "__path__", ())
    ]
    if filename.startswith((_PACKAGE, "<frozen", *(folder + os.sep for folder in folders))):
        return False
    return not filename.startswith(_STANDARD_LIBRARY) or "-packages" in filename


class Locator:
    """Gives "file.py:line", and keeps the line's text in the header for reports made elsewhere."""

    def __init__(self, root: Path, header: Header) -> None:
        self._root = os.path.join(root, "")
        self._header = header
        self._known: dict[tuple[str, int], str] = {}

    def here(self, outside: object = None) -> str | None:
        """The innermost line of the user's, passing over methods of the object `outside`.

        An installed library's line serves only where no layer of the user's calls that library.
        """
        frame: FrameType | None = sys._getframe(1)
        found = own = None
        while frame is not None and (filename := frame.f_code.co_filename) not in _boundaries:
            if own and frame.f_code.co_name == "_call_impl":  # so that line is in a layer
                found = own
                break
            if not own and _is_users(filename) and not _is_call_wrapper(frame, outside):
                if "-packages" in filename:
                    found = found or frame
                elif found:
                    own = frame
                else:
                    found = frame
                    break
            frame = frame.f_back
        return self.of_line(found.f_code.co_filename, found.f_lineno) if found else None

    def of_error(self, error: BaseException) -> str | None:
        """The innermost line of the user's that it passed through, or else of a library's."""
        places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
        places = [place for place in places if _is_users(place[0])]
        own = [place for place in places if "-packages" not in place[0]] or places
        return self.of_line(*own[-1]) if own else None

    def of_function(self, function: object) -> str | None:
        code = getattr(function, "__code__", None)
        if not isinstance(code, CodeType) or not _is_users(code.co_filename):
            return None
        return self.of_line(code.co_filename, code.co_firstlineno)

    def of_line(self, filename: str, line: int) -> str:
        location = self._known.get((filename, line))
        if location is None:
            shown = _without_folders(filename.removeprefix(self._root)).replace(os.sep, "/")
            location = self._known[filename, line] = f"{shown}:{line}"
            if text := linecache.getline(filename, line).strip():
                self._header.sources[location] = _shown_line(text)
        return location


@lru_cache(maxsize=4096)
def _shown_line(text: str) -> str:
    return redact(text)[:400]


def _without_folders(filename: str) -> str:
    """A file outside the root is named as it is imported, which tells nothing of the machine."""
    if not os.path.isabs(filename):
        return filename
    if "-packages" + os.sep in filename:
        return os.path.join("site-packages", filename.rpartition("-packages" + os.sep)[2])
    path = Path(filename)
    top = next((one for one in path.parents if not (one / "__init__.py").exists()), path.parent)
    return os.path.join("...", path.relative_to(top))


def say_where(error: Exception, node: Node, shapes: str) -> None:
    """Name the innermost layer, leaving the error's type and traceback as they are."""
    if not any(note.startswith("Raised in ") for note in getattr(error, "__notes__", ())):
        where = f"layer {node.name}" if node.name else "the model's own forward"
        given = f"with inputs of shape {shapes or 'none'}"
        add_note(error, f"Raised in {where} ({node.class_name}), {given}")


def _is_call_wrapper(frame: FrameType, module: object) -> bool:
    return frame.f_code.co_name == "__call__" and frame.f_locals.get("self") is module
