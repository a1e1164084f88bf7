"""The tokenizer that a GGUF file describes, and the tokens at which its texts end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from precast._spec.errors import InputError, UnsupportedError
from precast.checkpoints._gguf.checkpoint import GgufCheckpoint
from precast.llm._config import Config
from precast.llm._tokenizer import Tokenizer

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # types of token
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has one `eos_token_id`, where these families have several.
_END_TEXTS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<end_of_turn>", "<|return|>", "<|call|>"),
)
_ADVICE = "name the original model's folder or Hub name as tokenizer or --tokenizer"
_LONGEST_MERGED = 256  # characters, which bounds the search for a token's halves
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it

# The parts of the patterns by which a family cuts a text into words.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    pattern: str
    has_gpt2s_words: bool = False  # which then cut what the pattern leaves
    takes_whole_words: bool = False  # where they are tokens, whatever the merges say
    starts_with_bos: bool = False  # unless the file says
    is_composed: bool = False  # as Unicode's NFC


_LLAMA_3 = _Splitting(_words(r"\p{N}{1,3}"), takes_whole_words=True, starts_with_bos=True)
_SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA_3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(_words(r"\p{N}"), is_composed=True)),
    "smollm": _Splitting(r"\p{N}", has_gpt2s_words=True),
    "tekken": _LLAMA_3._replace(pattern=_cased_words("", r"\p{N}")),
    "gpt-4o": _Splitting(_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"), takes_whole_words=True),
}


class Vocabulary:
    def __init__(self, file: GgufCheckpoint) -> None:
        items = (
            (k.removeprefix(_PREFIX), v) for k, v in file.metadata.items() if k.startswith(_PREFIX)
        )
        self._file, self._settings = file, Config(dict(items))
        self._tokens: list[str] = self._list("tokens", str)
        self._types: list[int] = self._list("token_type", int) or [_NORMAL] * len(self._tokens)
        if len(self._types) != len(self._tokens):
            raise InputError("its tokens and their types differ in number: download it again")

    def end_tokens(self) -> list[int]:
        stated = (self._id_of(name) for name in ("eos", "eot", "eom"))
        named = (number for number, text in enumerate(self._tokens) if text in _END_TEXTS)
        return [*(number for number in stated if number is not None), *named]

    def tokenizer(self) -> Tokenizer:
        kind, splitting = self._settings.get("model"), self._settings.get("pre")
        if kind == "llama" and self._tokens:
            backend, has_bos = self._sentencepiece(), True
        elif kind == "gpt2" and self._tokens and splitting in _SPLITTINGS:
            backend = self._byte_level(_SPLITTINGS[splitting])
            has_bos = _SPLITTINGS[splitting].starts_with_bos
        else:
            raise UnsupportedError(
                f"its tokenizer ({kind!r:.40}, with the splitting {splitting!r:.40}) is missing or "
                f"not supported: {_ADVICE}"
            )
        backend.add_special_tokens(self._added((_UNKNOWN, _CONTROL)))
        backend.add_tokens(self._added((_USER_DEFINED,)))
        self._frame(backend, self._settings.flag("add_bos_token", default=has_bos))
        numbers = {name: self._id_of(key) for name, key in _NAMED.items()}
        named = {name: self._tokens[at] for name, at in numbers.items() if at is not None}
        return Tokenizer(backend, {}, named)

    def _byte_level(self, splitting: _Splitting) -> Any:
        pairs = (merge.partition(" ") for merge in self._list("merges", str))
        merges = [(left, right) for left, _, right in pairs]
        backend = self._backend(merges, ignore_merges=splitting.takes_whole_words)
        if splitting.is_composed:
            backend.normalizer = normalizers.NFC()
        cut = pre_tokenizers.Split(Regex(splitting.pattern), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(False, use_regex=splitting.has_gpt2s_words)
        backend.pre_tokenizer = pre_tokenizers.Sequence([cut, to_bytes])
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self) -> Any:
        """It joins the two neighbours that make the token with the highest score."""
        if len(scores := self._list("scores", float)) != len(self._tokens):
            raise InputError(f"its tokens lack their scores: {_ADVICE}")
        known = set(self._tokens)
        ranked = sorted(range(len(scores)), key=lambda number: -scores[number])
        merges = [
            (text[:cut], text[cut:])
            for text in (self._tokens[at] for at in ranked if self._types[at] == _NORMAL)
            for cut in range(1, min(len(text), _LONGEST_MERGED))
            if text[:cut] in known and text[cut:] in known
        ]
        backend = self._backend(merges, byte_fallback=True)
        marking: list[Any] = [normalizers.Replace(" ", _SPACE)]
        unmarking: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback()]
        if self._settings.flag("add_space_prefix", default=True):
            marking.append(normalizers.Prepend(_SPACE))
            unmarking += [decoders.Fuse(), decoders.Strip(" ", left=1)]
        backend.normalizer = normalizers.Sequence(marking)
        backend.decoder = decoders.Sequence(unmarking)
        return backend

    def _backend(self, merges: list[tuple[str, str]], **options: Any) -> Any:
        numbers = {text: number for number, text in enumerate(self._tokens)}
        if not all({left, right, left + right} <= numbers.keys() for left, right in merges):
            raise InputError(f"its merges do not fit its tokens: {_ADVICE}")
        return tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges, **options))

    def _added(self, types: Sequence[int]) -> list[AddedToken]:
        pairs = zip(self._tokens, self._types, strict=True)
        return [AddedToken(text, normalized=False) for text, kind in pairs if kind in types]

    def _frame(self, backend: Any, has_bos: bool) -> None:
        """The tokens that a plain text gets at its ends."""
        wanted = {"bos": has_bos, "eos": self._settings.flag("add_eos_token")}
        numbers = {name: self._id_of(name) for name in wanted if wanted[name]}
        ends = {name: number for name, number in numbers.items() if number is not None}
        order = [part for part in ("bos", "$A", "eos") if part in ("$A", *ends)]
        backend.post_processor = processors.TemplateProcessing(order, None, list(ends.items()))

    def _id_of(self, name: str) -> int | None:
        number = self._settings.get(f"{name}_token_id")
        return number if type(number) is int and 0 <= number < len(self._tokens) else None

    def _list(self, name: str, kind: type) -> list[Any]:
        items = self._file._list(_PREFIX + name)
        if items and type(items[0]) is not kind:
            raise InputError(f"{_PREFIX}{name} has the wrong type: download it again")
        return items
