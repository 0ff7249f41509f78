"""Resolving OmegaConf's `${...}`, so that a value which cannot resolve fails only if it is used."""

from __future__ import annotations

from typing import Any

from pytest_modelhealth.errors import ModelHealthError, first_line, import_extra
from pytest_modelhealth.spec.config.tree import Unclear, key_path, map_leaves


def interpolated(tree: dict[str, Any], name: str) -> Any:
    """Plain containers with their interpolations resolved."""
    omegaconf = import_extra("omegaconf", "hydra")
    objects: dict[str, Any] = {}  # OmegaConf would refuse some of these and rebuild others

    def hidden(leaf: Any) -> Any:
        if leaf is None or type(leaf) in (str, int, float, bool):
            return leaf
        objects[label := f"<object {len(objects)}>"] = leaf
        return label

    try:
        config = omegaconf.OmegaConf.create(map_leaves(hidden, tree))
    except omegaconf.errors.OmegaConfBaseException as error:
        raise ModelHealthError(f"{name} has a bad interpolation: {error}") from None
    return map_leaves(lambda leaf: objects.get(leaf, leaf), resolved(config, name))


def resolved(config: Any, name: str) -> Any:
    """An OmegaConf config as plain mappings and lists."""
    omegaconf = import_extra("omegaconf", "hydra")

    def convert(node: Any, where: str, above: tuple[int, ...]) -> Any:
        if not omegaconf.OmegaConf.is_config(node):
            return node
        if id(node) in above:
            return Unclear.because("unresolved", f"{where} refers to a section that contains it.")
        is_list = omegaconf.OmegaConf.is_list(node)
        keys = range(len(node)) if is_list else node.keys()
        values = {
            key: value_of(node, key, key_path(where, key), (*above, id(node))) for key in keys
        }
        return list(values.values()) if is_list else values

    def value_of(node: Any, key: Any, where: str, above: tuple[int, ...]) -> Any:
        try:
            return convert(node[key], where, above)
        except omegaconf.MissingMandatoryValue:
            return Unclear.because("???", f"{where} is ???. Give it a value with overrides.")
        except omegaconf.errors.OmegaConfBaseException as error:
            cause = first_line(error)
            return Unclear.because("unresolved", f"{where} cannot be resolved: {cause}")

    return convert(config, f"{name}: ", ())
