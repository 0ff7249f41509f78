"""From options to a judged run."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pytest_modelhealth.adapters.devices import is_available
from pytest_modelhealth.adapters.job import Callbacks, Job
from pytest_modelhealth.adapters.torch.memory import check_fits, memory_guard
from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import Finding, Verdict
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.errors import MissingDeviceError, ModelHealthError
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.run.context import RunContext, prepared
from pytest_modelhealth.run.hooks import current_hooks
from pytest_modelhealth.run.judging import close_record, conclude, open_record
from pytest_modelhealth.run.signatures import check_factory, check_functions
from pytest_modelhealth.spec.config.load import is_config, load_options
from pytest_modelhealth.spec.options import Options, merged, refuse_unused, unused

_PROMISES = {"causal": "causal-leak", "padding_mask": "padding-leak"}


def examine(model: Any = None, **options: Any) -> Health:
    """Train a model for a few steps, record every layer, and judge it.

    It takes the marker's options. Findings do not raise: call `assert_healthy()` on the result.
    """
    __tracebackhide__ = True
    context = RunContext(current_hooks())
    resolved = resolve([{"model": model, **options}], context)
    warn_of_missing_device(resolved)
    return run(resolved, context)


def resolve(levels: Sequence[Mapping[str, Any]], context: RunContext) -> Options:
    """Check and merge the options of each mark or call, from the weakest, and load any config."""
    __tracebackhide__ = True
    for level in levels:
        refuse_unused(level)
    given = {k: v for k, v in merged(*levels).items() if k != "model" or v is not None}
    options = Options(**merged(context.defaults, given))
    if options.model is None and options.train is None:
        raise ModelHealthError(
            "There is no model to examine. Pass model= or train=, define a modelhealth_model "
            "fixture, or set modelhealth_config in the pytest configuration."
        )
    if options.train is None and is_config(options.model):
        loaded = load_options(
            options.model,
            overrides=options.overrides,
            component=options.component,
            user_dir=options.user_dir,
            root=context.root,
            hook=context.hook.relay,
        )
        options = Options(**merged(context.defaults, loaded, given, {"model": loaded["model"]}))
    elif options.overrides and options.train is None:
        raise ModelHealthError(
            "overrides change the keys of a config, and this model is not given as one. "
            "Pass a config path or mapping as model=, or drop overrides."
        )
    check_functions(options)
    for comparison in options.comparisons(of_training=True) if options.train is None else ():
        raise ModelHealthError(
            f"{comparison} compares two trainings. Pass the first as train=, in place of model=."
        )
    if context.missing_device != "cpu" and not is_available(options.device):
        raise MissingDeviceError(f"The device {options.device!r} is not available on this machine.")
    return options


def warn_of_missing_device(options: Options) -> None:
    """For a run outside a marked test, which has no summary to say so."""
    if not is_available(options.device):
        message = f"The device {options.device!r} is not available, so the run uses the CPU."
        warnings.warn(message, stacklevel=3)


def run(options: Options, context: RunContext) -> Health:
    __tracebackhide__ = True
    context = context.reviewed_by(partial(_listing_unused, options))
    if options.train is None:
        health = _run_steps(options, context)
    else:
        from pytest_modelhealth.run.training import run_training

        health = run_training(options, context)
    _warn_of_untested_promises(options, health)
    return health


def repeat(options: Options, context: RunContext, callbacks: Callbacks) -> Record:
    """Train again, with the user's callbacks and then these, but with no checks or probes."""
    __tracebackhide__ = True
    options = replace(options, checks=(), watch=(), compare=(), keep=None)
    return run(options, context.repeated().followed_by(callbacks))._record


def _listing_unused(options: Options, dump: DumpAnalyzer, verdict: Verdict) -> Verdict:
    left_out = (one for one in options.compare if one.kind not in (options.checks or ()))
    messages = unused(vars(options)) + [
        f"{one} is unused, as checks= leaves out {one.kind}"
        for one in (() if options.checks is None else left_out)
    ]
    notes = (Finding("unused-option", message=message, level="note") for message in messages)
    return replace(verdict, notes=(*verdict.notes, *notes))


def _warn_of_untested_promises(options: Options, health: Health) -> None:
    """A passing test prints nothing, and would seem to have kept them."""
    for name, kind in _PROMISES.items():
        if getattr(options, name) and kind in health.skipped and not health.findings:
            promise = f"{name}={getattr(options, name)!r}"
            warnings.warn(f"{promise} was not tested: {health.skipped[kind]}.", stacklevel=1)


def _run_steps(options: Options, context: RunContext) -> Health:
    __tracebackhide__ = True
    hook, relay = context.hook, context.hook.relay
    with prepared(options, context.root) as device:
        borrowed = relay.pytest_modelhealth_backend(model=options.model) is not None
        model = options.model if borrowed else _build(options.model)
        backend = relay.pytest_modelhealth_backend(model=model)
        if backend is None:
            raise ModelHealthError(
                f"The model's factory returned {type(model).__name__}, which no backend can train. "
                "It must return a torch.nn.Module or a Thinc model."
            )
        options = _with_own_options(model, options, relay)
        record = open_record(options, context.dump_to)
        record.header.run.device, record.header.run.reinitialised = device, not borrowed
        if not (borrowed and hook.is_repeat):  # an instance still has what this did the first time
            hook.run_start(model, options)
        # A fresh model would lack what a plugin's callback does to this one.
        build = None if borrowed or hook.may_alter_the_model else options.model
        predict = backend(Job(model, options, record, hook, context.root, borrowed, build))
        close_record(record, options, saved=context.dump_to is not None)
    return conclude(DumpAnalyzer._of([record]), options, hook, predict)


def _build(factory: Any) -> Any:
    __tracebackhide__ = True
    if not callable(factory):
        raise ModelHealthError(
            f"model={factory!r:.80} is not a model. Pass a factory or class, an instance, "
            "a config path or a config mapping."
        )
    check_factory(factory)
    with torch.inference_mode(False), memory_guard(factory):
        model = factory()
    check_fits(model)
    return model


def _with_own_options(model: Any, options: Options, relay: Any) -> Options:
    own = merged(relay.pytest_modelhealth_model_options(model=model, options=options) or {})
    unset = Options()
    return replace(
        options, **{k: v for k, v in own.items() if getattr(options, k) is getattr(unset, k)}
    )
