"""Run `parity.cached()` on the families of `transformers` that decode, shrunk.

    python benchmarks/cached_decoding.py
    python benchmarks/cached_decoding.py --match Mamba Bart

Prints a line for each family, then the totals.
"""

from __future__ import annotations

import argparse
import warnings
from collections import Counter
from functools import partial
from typing import Any

import transformers
from architecture_list import FAMILIES, VOCAB, plain, shrunk

from pytest_modelhealth import examine, parity, synthetic
from pytest_modelhealth.report.findings import headline

CAUSAL = {
    **FAMILIES["decoder"],
    **FAMILIES["experts"],
    **FAMILIES["state-space"],
    **plain("GPT2LMHeadModel LlamaForCausalLM OPTForCausalLM MambaForCausalLM MixtralForCausalLM"),
    "MistralForCausalLM": {"sliding_window": 4},
    "Gemma2ForCausalLM": {"sliding_window": 4},
}
ENCODER_DECODERS = {
    name: settings
    for name, settings in (FAMILIES["seq2seq"] | plain("T5ForConditionalGeneration")).items()
    if name.endswith(("Generation", "MTModel"))
}


def outcome(name: str, settings: dict[str, Any]) -> tuple[str, str]:
    try:
        health = examine(
            partial(shrunk, name, settings),
            inputs=synthetic.tokens(3, 12, vocab=VOCAB, labels="next") if name in CAUSAL else None,
            steps=1,
            checks=["mismatch"],
            compare=[parity.cached()],
        )
    except Exception as error:
        return "error", f"{error!r:.200}"
    return ("mismatch", headline(health.findings[0])) if health.findings else ("quiet", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", nargs="+", default=[""], help="parts of class names")
    words = parser.parse_args().match
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for title, members in ("causal", CAUSAL), ("encoder-decoder", ENCODER_DECODERS):
        totals: Counter[str] = Counter()
        for name in (name for name in members if any(word in name for word in words)):
            verdict, detail = outcome(name, members[name])
            totals[verdict] += 1
            print(f"{verdict:9}{name} {detail}", flush=True)
        print(f"{title}: {dict(totals)}")


if __name__ == "__main__":
    main()
