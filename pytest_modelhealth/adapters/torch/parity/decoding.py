"""Decoding a batch piece by piece through the model's cache, as generation does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters.locations import starts_user_code
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall
from pytest_modelhealth.adapters.torch.inference.calling import LABELS, Forward
from pytest_modelhealth.adapters.torch.inference.outputs import predictions
from pytest_modelhealth.adapters.torch.trees import field
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.compare.joining import Grid

starts_user_code(__file__)

_CACHES = (
    "past_key_values",
    r"past\w*|\w*caches?(_params)?|kvs?",
    r"\w*states?|hidden|h[x0]?|mems",
)
_NO_CACHES = re.compile(r"^(use|output|return|encoder)_|length|_len$")
_OFFSETS = re.compile(r"start(_pos\w*)?|offset|\w+_offset|past_len(gth)?")
_DECODED = re.compile(
    r"decoder_input_ids|decoder_inputs_embeds|(tgt|trg|dec(oder)?)(_in\w*|_ids|_tokens)?"
)
_SEVERAL = 3
_OWN_ROUTE = "Write the decoding loop as a function, and pass parity.route(decode)"


@dataclass(frozen=True)
class Decoding:
    """The batch as keywords, and how to cut it."""

    forward: Forward
    given: dict[str, Any]
    tokens: str  # the keyword of the sequence that is decoded
    along: tuple[str, ...]  # all that have a value for each of its positions
    cache: str
    axis: int  # of the positions
    grid: Grid
    sizes: tuple[int, ...] = ()  # of the pieces

    def whole(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        __tracebackhide__ = True
        return _logits(model(**self._keywords(0, sum(self.sizes))))

    def in_pieces(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        __tracebackhide__ = True
        logits, start = [], 0
        state: dict[str, Any] = {}
        for size in self.sizes:
            keywords = self._keywords(start, start + size) | state
            if "use_cache" in self.forward.names or self.forward.takes_any_name:
                keywords["use_cache"] = True
            output = model(**keywords)
            logits.append(_logits(output))
            state, start = {self.cache: self._cache_in(output, logits[-1])}, start + size
        has_all = logits[0].shape[self.axis] == self.sizes[0]  # some give only the last position's
        return torch.cat(logits, self.axis) if has_all else logits[-1]

    def _keywords(self, start: int, stop: int) -> dict[str, Any]:
        keywords = dict(self.given)
        for name in self.along:
            first = 0 if "mask" in name else start  # a mask covers the cache too
            keywords[name] = keywords[name].narrow(self.axis, first, stop - first).clone()
        for name in self.forward.names:
            if name == "cache_position":
                keywords[name] = torch.arange(start, stop, device=keywords[self.tokens].device)
            elif _OFFSETS.fullmatch(name):
                keywords[name] = start
        return keywords

    def _cache_in(self, output: Any, logits: Tensor) -> Any:
        named = (field(output, name) for name in (self.cache, "past_key_values", "cache"))
        listed = output if isinstance(output, tuple | list) else ()
        rest = (one for one in listed if one is not logits and getattr(one, "shape", None) != ())
        if (cache := next((one for one in (*named, *rest) if one is not None), None)) is None:
            raise CannotProbe(f"the model does not return its {self.cache}. {_OWN_ROUTE}")
        return cache

    def left_padded(self, mask: str) -> Decoding:
        """Each further sample starts later, with positions counted from its first token."""
        samples, length = self.grid.real.shape
        starts = (torch.arange(samples) + (samples == 1)) % (length // 2)
        real = torch.arange(length) >= starts[:, None]
        tokens = self.given[self.tokens]
        flags = (real if self.axis else real.T).to(tokens.device)
        given = {mask: flags.to(getattr(self.given.get(mask), "dtype", torch.long))}
        if "position_ids" in self.forward.names:
            given["position_ids"] = (flags.cumsum(self.axis) - 1).clamp(min=0)
        along = tuple(dict.fromkeys([*self.along, *given]))
        grid = replace(self.grid, real=real.numpy())
        return replace(self, given=self.given | given, along=along, grid=grid)


def decodings(call: ModelCall, grid: Grid) -> Iterator[tuple[str, Decoding]]:
    """Each way to decode, the plainest first, with its description."""
    plain = _decoding_of(call, grid)
    length = plain.grid.real.shape[1]
    prefix = length // 2
    single = (prefix, *[1] * (length - prefix))
    several = (prefix, *map(len, torch.arange(length - prefix).split(_SEVERAL)))
    ways = [("", plain)]
    if "attention_mask" in plain.forward.names and not _DECODED.fullmatch(plain.tokens):
        ways.append((" and with left padding", plain.left_padded("attention_mask")))
    for padding, one in ways:
        after = f"after a prefix of {prefix}{padding}"
        yield f"by one token {after}", replace(one, sizes=single)
        yield f"by several tokens {after}", replace(one, sizes=several)


def _decoding_of(call: ModelCall, grid: Grid) -> Decoding:
    model, axis = call.layer.module, 1 - min(grid.batch_axis, 1)
    forward = Forward(model)
    names = [name for name in forward.names if not _NO_CACHES.search(name)]
    cache = next((n for form in _CACHES for n in names[1:] if re.fullmatch(form, n)), None)
    if cache is None:
        raise CannotProbe(f"forward takes no past_key_values or other cache. {_OWN_ROUTE}")
    given = forward.named(call.args, call.kwargs)
    config = getattr(model, "config", None)
    if "decoder_input_ids" in names and isinstance(labels := given.get("labels"), Tensor):
        given.setdefault("decoder_input_ids", labels.clamp(min=0))
    given = {
        name: None if name == cache else value
        for name, value in given.items()
        if name in forward.required or not (LABELS.search(name) or name in (cache, "use_cache"))
    }
    sequences = [n for n, v in given.items() if isinstance(v, Tensor) and v.ndim > 1]
    sequences.sort(key=lambda name: (not _DECODED.fullmatch(name), "mask" in name))
    if not sequences or given[sequences[0]].shape[axis] < 4:
        raise CannotProbe("no input is a sequence of 4 positions or more. Pass one in inputs=")
    tokens = sequences[0]
    shape = given[tokens].shape[:2]
    is_seq2seq = _DECODED.fullmatch(tokens)
    along = [
        name
        for name in sequences
        if given[name].shape[:2] == shape and (not is_seq2seq or name[:3] == tokens[:3])
    ]
    for name in along:  # padding on the right is not decoded, so here all positions are real
        if "mask" in name:
            given[name] = torch.full_like(given[name], "pad" not in name)
    if type(pad := getattr(config, "pad_token_id", None)) is int and given[tokens].ndim == 2:
        given[tokens] = given[tokens].masked_fill(given[tokens] == pad, abs(pad - 1))
    real = torch.ones(shape[1 - axis], shape[axis], dtype=torch.bool).numpy()
    return Decoding(forward, given, tokens, tuple(along), cache, axis, replace(grid, real=real))


def _logits(output: Any) -> Tensor:
    if (found := next((one for one in predictions(output) if one.ndim > 1), None)) is None:
        raise CannotProbe(f"the model returns no logits. {_OWN_ROUTE}")
    return found
