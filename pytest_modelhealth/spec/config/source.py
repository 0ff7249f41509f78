"""What a config loader is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.config.formats import PARSERS, parse, read_text
from pytest_modelhealth.spec.config.overrides import Written, overridden
from pytest_modelhealth.spec.config.tree import check_size


@dataclass(frozen=True)
class ConfigSource:
    """A config file, folder or mapping, with what the user asked of it."""

    path: Path | None  # absolute, and it exists; None for a mapping
    mapping: Mapping[str, Any] | None  # where set, it stands for the content of `path`
    overrides: tuple[Written, ...]  # Hydra's strings and (key, value) pairs, in order
    component: str | None
    user_dir: Path | None
    root: Path
    hook: Any
    composed: bool = False  # its defaults and interpolations are already resolved
    from_hydra: bool = False  # so its sections reach the user's code as OmegaConf's containers
    model_only: bool = False  # it is the model's section of a file that supplies options
    named_by: tuple[Path | None, ...] = ()  # the files whose `model` led here

    @property
    def name(self) -> str:
        """What messages call it."""
        return "the config mapping" if self.path is None else shown(self.path, self.root)

    @property
    def suffix(self) -> str:
        """The extension, in lower case."""
        return "" if self.path is None else self.path.suffix.lower()

    @property
    def supplies_options(self) -> bool:
        named_so = self.path is not None and self.path.stem.lower().endswith(".modelhealth")
        return named_so and not self.model_only

    @property
    def is_hugging_face(self) -> bool:
        keys = set() if self.supplies_options else set(self.data or ())
        return "model_type" in keys and not keys & {"model", "defaults", "_target_", "class_path"}

    @cached_property
    def text(self) -> str:
        """The file's text, whatever its encoding and line ends."""
        if self.path is None:
            raise ModelHealthError("A config mapping has no text. Read its `data`.")
        return read_text(self.path, self.name)

    @cached_property
    def data(self) -> Mapping[str, Any] | None:
        """The content before overrides. None unless it is a mapping, TOML, YAML or JSON."""
        if self.mapping is not None:
            check_size(self.mapping, self.name)
            return self.mapping
        if self.path is None or self.suffix not in PARSERS or self.path.is_dir():
            return None
        tree = parse(self.text, self.suffix, self.name) if self.text.strip() else None
        if not isinstance(tree, Mapping):
            found = "is empty" if tree is None else f"holds a {type(tree).__name__}"
            raise ModelHealthError(f"{self.name} {found}. A config is a mapping with a model key.")
        return tree

    def overridden(self) -> dict[str, Any]:
        """A copy of `data` with the overrides applied."""
        return dict(overridden(self.data or {}, self.overrides, self.name))


def shown(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix() if root in path.parents else str(path)
