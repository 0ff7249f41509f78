"""Examine every forecasting model that BasicTS 1.1 bundles, at a small size.

    python benchmarks/basicts_models.py [MODEL ...]

Exits with 1 unless the parameters that DUET, StemGNN and TimeKAN never use are found.
"""

import dataclasses
import pkgutil
import sys
from importlib import import_module

import basicts.models
from basicts.configs import BasicTSForecastingConfig

from pytest_modelhealth import examine

KNOWN_UNUSED = {"DUET", "StemGNN", "TimeKAN"}
# Each model takes those of these that its config declares.
SMALL = {
    "input_len": 96,
    "output_len": 48,
    "label_len": 24,
    "num_features": 7,
    "hidden_size": 32,
    "intermediate_size": 64,
    "n_heads": 2,
    "period_len": 12,
}
SPECIAL = {
    "FiLM": {"hidden_size": [32]},
    "Leddam": {"period": 8},
    "MTSMixer": {"temporal_hidden_size": 32, "channel_hidden_size": 16},
    "StemGNN": {"input_len": 12, "output_len": 12, "hidden_size": 2},
    "TiDE": {"output_len": 96},  # it needs equal lengths
    "Timer": {"patch_len": 48, "output_len": 96, "num_features": 1, "num_layers": 2},
}


def config_of(name):
    package = import_module(f"basicts.models.{name}")
    model = getattr(package, f"{name}ForForecasting", None) or getattr(package, name)
    config_class = getattr(package, f"{name}Config")
    declared = {field.name for field in dataclasses.fields(config_class)}
    sizes = {**SMALL, **SPECIAL.get(name, {})}
    return BasicTSForecastingConfig(
        model=model,
        model_config=config_class(**{key: sizes[key] for key in sizes if key in declared}),
        dataset_name="synthetic",
        dataset_params={key: sizes[key] for key in ("input_len", "output_len", "num_features")},
        callbacks=[callback() for callback in getattr(model, "_required_callbacks", ())],
    )


def main(names):
    names = names or [module.name for module in pkgutil.iter_modules(basicts.models.__path__)]
    ran, flagged, unused = [], [], set()
    for name in names:
        try:
            health = examine(config_of(name))
        except Exception as error:
            print(f"{name}: does not run: {type(error).__name__}: {error!s:.200}", flush=True)
            continue
        ran.append(name)
        flagged += [name] if health.findings else []
        print(f"{name}: {len(health.findings) or 'no'} findings", flush=True)
        for finding in health.findings:
            print(f"    {finding.kind} in {finding.layer!r}: {finding.message}")
        if any(finding.kind == "no-gradient" for finding in health.findings):
            unused.add(name)
    missed = sorted(KNOWN_UNUSED.intersection(names) - unused)
    print(f"\n{len(ran)} of {len(names)} run; {len(flagged)} have findings: {', '.join(flagged)}")
    print(f"Known unused parameters that were missed: {', '.join(missed) or 'none'}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
