"""Loading configs as `examine` does, without running the model."""

import textwrap
from pathlib import Path

from pytest_modelhealth.run.hooks import current_hooks
from pytest_modelhealth.spec.config.load import load_options
from pytest_modelhealth.spec.config.user_code import importable
from pytest_modelhealth.spec.options import validated


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return name


def options_of(config, overrides=(), component=None, user_dir=None):
    return load_options(
        config,
        overrides=validated({"overrides": overrides})["overrides"],
        component=component,
        user_dir=user_dir,
        root=Path.cwd(),
        hook=current_hooks().relay,
    )


def build(config, overrides=(), component=None, user_dir=None):
    options = options_of(config, overrides, component, user_dir)
    with importable(user_dir or options.get("user_dir"), Path.cwd()):
        return options["model"]()
