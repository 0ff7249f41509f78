"""Resolving OmegaConf's `${...}`, so that a value which cannot resolve fails only if it is used."""

from __future__ import annotations

from typing import Any

from pytest_modelhealth.errors import import_extra
from pytest_modelhealth.spec.config.tree import Unclear, key_path


def resolved(config: Any, name: str) -> Any:
    """An OmegaConf config as plain mappings and lists."""
    omegaconf = import_extra("omegaconf", "hydra")

    def convert(node: Any, where: str, above: tuple[int, ...]) -> Any:
        if not omegaconf.OmegaConf.is_config(node):
            return node
        if id(node) in above:
            return Unclear.because("${...}", f"{where} refers to a section that contains it.")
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
            cause = str(error).partition("\n")[0]
            return Unclear.because("${...}", f"{where} cannot be resolved: {cause}")

    return convert(config, f"{name}: ", ())
