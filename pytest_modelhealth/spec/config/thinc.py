"""Thinc and spaCy `.cfg` files: a bare `[model]`, or a pipeline with its components."""

from __future__ import annotations

import configparser
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pytest_modelhealth.errors import ModelHealthError, did_you_mean, import_extra
from pytest_modelhealth.hookimpl import hookimpl
from pytest_modelhealth.spec.config.formats import (
    MAX_DEPTH,
    TOO_DEEP,
    error_at,
    line_of,
    syntax_error,
)
from pytest_modelhealth.spec.config.overrides import overridden
from pytest_modelhealth.spec.config.source import ConfigSource
from pytest_modelhealth.spec.config.tree import check_size, clear, map_leaves, nodes_where


@hookimpl
def pytest_modelhealth_load_config(source: ConfigSource) -> Mapping[str, Any] | None:
    if not _is_thincs(source):
        return None
    thinc = import_extra("thinc.api", "spacy")
    written = _parsed(thinc, source) if source.mapping is None else source.mapping
    check_size(written, source.name)
    tree = map_leaves(clear, overridden(written, source.overrides, source.name))
    with config_errors(source.name):
        config = thinc.Config(tree, is_interpolated=False).interpolate()
    if "nlp" in config:
        return {"model": _pipeline_factory(config, source)}
    key = source.component or "model"
    blocks = nodes_where(_is_call, config)
    if (block := blocks.get(key)) is None:
        known = ", ".join(list(blocks)[:12])
        raise ModelHealthError(
            f"{source.name} has no [nlp] section, and no [{key}] with a key such as @layers."
            + (f" With component=, pick one of: {known}." if known else "")
        )
    options = {"model": lambda: _resolved(key, block, source)}
    optimizer = config.get("optimizer") or config.get("training", {}).get("optimizer")
    if not _is_call(optimizer):
        return options
    return {**options, "optimizer": lambda model: _resolved("optimizer", optimizer, source)}


@contextmanager
def config_errors(name: str) -> Iterator[None]:
    """Thinc's and spaCy's complaints about a config. An error in a user's layer passes through."""
    from catalogue import RegistryError
    from confection import ConfigValidationError

    try:
        yield
    except ConfigValidationError as error:
        problem = ConfigValidationError.from_error(error, show_config=False).text
        raise ModelHealthError(f"{name}: {_one_paragraph(problem)}") from None
    except RegistryError as error:
        problem = re.split(r"Available names|If you're using", str(error))[0]
        known = str(error).rpartition("Available names:")[2].replace(",", " ").split()
        wanted = re.search(r"'(.+?)'", problem)
        raise ModelHealthError(
            f"{name}: {_one_paragraph(problem)}{did_you_mean(wanted and wanted[1], known)} "
            "For code of your own, pass user_dir: a package that registers it when imported."
        ) from None
    except configparser.Error as error:
        raise ModelHealthError(f"{name}: {_one_paragraph(str(error))}") from None
    except (ValueError, OSError, ImportError) as error:
        if not re.match(r"\[E\d+]", str(error)):  # the codes of spaCy's own messages
            raise
        raise ModelHealthError(f"{name}: {_one_paragraph(str(error))}") from None


def _one_paragraph(text: str) -> str:
    lines = (" ".join(line.split()) for line in text.splitlines())
    return "; ".join(filter(None, lines))[:600]


def _is_thincs(source: ConfigSource) -> bool:
    if source.mapping is not None:
        return _is_call(source.mapping.get("model")) or {"nlp", "components"} <= set(source.mapping)
    return source.suffix == ".cfg" and source.path is not None and source.path.is_file()


def _parsed(thinc: Any, source: ConfigSource) -> Any:
    text, name = source.text, source.name
    if not text.strip():
        raise ModelHealthError(f"{name} is empty. It needs a [model] or an [nlp] section.")
    if deep := re.search(rf"^\s*\[([^].\n]*\.){{{MAX_DEPTH}}}", text, re.MULTILINE):
        raise error_at(name, line_of(text, deep.end()), TOO_DEEP)
    try:
        # confection would report these without the line, or not as its own errors.
        parser = configparser.ConfigParser(interpolation=None)
        parser.optionxform = str  # type: ignore[assignment, method-assign]
        parser.read_string(text)
    except configparser.MissingSectionHeaderError as error:
        raise syntax_error(text, name, error.lineno, "a [section] must come first") from None
    except configparser.ParsingError as error:
        raise syntax_error(text, name, error.errors[0][0], "expected key = value") from None
    except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
        what = f"key {error.option!r}" if hasattr(error, "option") else f"[{error.section}]"
        raise error_at(name, error.lineno or 1, f"duplicate {what}. Keep one of the two.") from None
    if comma := re.search(r"^[^#;\n]*=[ \t]*[-+]?\d+,\d+[ \t]*$", text, re.MULTILINE):
        raise syntax_error(text, name, line_of(text, comma.start()), "invalid number")
    with config_errors(name):
        return thinc.Config().from_str(text, interpolate=False)


def _is_call(node: Any) -> bool:
    return isinstance(node, Mapping) and any(str(key).startswith("@") for key in node)


def _resolved(key: str, block: Mapping[str, Any], source: ConfigSource) -> Any:
    """spaCy's registry holds Thinc's too, but takes seconds to import."""
    __tracebackhide__ = True
    registry = import_extra("thinc.api", "spacy").registry
    calls = [pair for call in nodes_where(_is_call, block).values() for pair in call.items()]
    if not all(registry.has(k[1:], str(v)) for k, v in calls if str(k).startswith("@")):
        registry = import_extra("spacy", "spacy").registry
    with config_errors(source.name):
        return registry.resolve({key: block})[key]


def _pipeline_factory(config: Any, source: ConfigSource) -> Any:
    spacy = import_extra("spacy", "spacy")
    names, wanted = list(config["nlp"].get("pipeline") or ()), source.component
    if wanted is not None and wanted not in names:
        raise ModelHealthError(
            f"{source.name} has no component {wanted!r}.{did_you_mean(wanted, names)} "
            f"Its pipeline is: {', '.join(names) or 'empty'}."
        )
    # Other components may need code or packages that this test has no use for.
    blocks = config.get("components", {})
    kinds = {name: blocks.get(name, {}).get("factory", name) for name in names}
    unused = [n for n in names if wanted not in (None, n) and kinds[n] != "tok2vec"]

    def build() -> Any:
        __tracebackhide__ = True
        with config_errors(source.name):
            return spacy.util.load_model_from_config(config.copy(), auto_fill=True, exclude=unused)

    return build
