"""How tokens are chosen and when a text ends: the model's defaults, and a call's own settings."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from precast._arrays.host import as_int
from precast._operators.sampling.arguments import INT64_END, checked_number
from precast._spec.errors import InputError
from precast.llm._config import Config

# Each of these changes the text in transformers or vLLM, unless it has this value.
_REFUSED = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "constraints")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "top_h", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    "token_healing": False,
}
_NUMBERS = ("temperature", "top_k", "top_p", "repetition_penalty")
GENERATION_KEYS = (
    *_REFUSED,
    *_NUMBERS,
    *("do_sample", "eos_token_id", "stop_strings", "max_length", "max_new_tokens"),
)


@dataclass(frozen=True)
class Sampling:
    is_random: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1

    def without_texts(self) -> Sampling:
        """Only what a step's calls depend on."""
        return replace(self, seed=0, stop=(), stop_tokens=frozenset())

    def with_numbers(self, numbers: dict[str, Any]) -> Sampling:
        """None keeps a number as it is."""
        checked = {name: checked_number(v, name) for name, v in numbers.items() if v is not None}
        return replace(self, **checked)

    def for_call(self, numbers: dict[str, Any], stop: object, stop_tokens: object) -> Sampling:
        is_asked = any(numbers[name] is not None for name in ("temperature", "top_k", "top_p"))
        own = replace(self, is_random=self.is_random or is_asked, seed=secrets.randbelow(INT64_END))
        if stop is not None:
            own = replace(own, stop=_strings(stop, "stop"))
        if stop_tokens is not None:
            own = replace(own, stop_tokens=_ids(stop_tokens, "stop_tokens"))
        return own.with_numbers(numbers)


def read_sampling(
    generation: Config, model: Config, end_token: int | None, applies: bool
) -> Sampling:
    """`end_token` is the tokenizer's. Unless `generation` `applies`, only its stop tokens count."""
    stated = generation.get("eos_token_id")
    if stated is None:
        stated = model.get("eos_token_id")
    ends = _ids([] if stated is None else stated, "eos_token_id")
    sampling = Sampling(stop_tokens=ends if end_token is None else ends | {end_token})
    if not applies:
        return sampling
    advice = "skip these settings with generation_config=False or --no-generation-config"
    generation.refuse(_REFUSED, advice)
    numbers = {name: generation.get(name) for name in _NUMBERS}
    if numbers["top_k"] == -1:  # as vLLM spells it
        numbers["top_k"] = 0
    stop = _strings(generation.get("stop_strings") or (), "stop_strings")
    return replace(sampling, is_random=generation.flag("do_sample"), stop=stop).with_numbers(
        numbers
    )


def _ids(value: object, name: str) -> frozenset[int]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return frozenset(as_int(item, f"a token of {name}") for item in items)


def _strings(value: object, name: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(s, str) and s for s in items):
        raise InputError(f"{name} is {value!r:.60}: pass a string or a list of them, none empty")
    return tuple(items)
