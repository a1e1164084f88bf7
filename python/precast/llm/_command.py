"""`precast generate`."""

from __future__ import annotations

import argparse
import sys
import unicodedata
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from precast._spec.errors import InputError
from precast.llm import _begin

if TYPE_CHECKING:
    from precast.llm._scheduler import Piece

_NUMBERS = ("temperature", "top_k", "top_p", "repetition_penalty", "seed")
_FOR_STREAM = (*_NUMBERS, "max_tokens", "stop", "chat", "keep_special_tokens")
_FOR_LOAD = (
    *("weights", "group_size", "head", "dtype", "cache_dtype", "cache_tokens", "max_batch"),
    *("tokenizer", "generation_config", "revision"),
)


def add_generate(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_generate)
    add = parser.add_argument
    add("model", help="a model's folder, its name on the Hugging Face Hub, or a GGUF file")
    add("--prompt", action="append", required=True, help="repeat it for a batch; - reads stdin")
    add("--device", default="cuda", help="a GPU, as 1 or cuda:1, or cpu (cuda)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", help="a system message ahead of each prompt")
    form.add_argument(
        "--no-chat",
        dest="chat",
        action="store_const",
        const=False,
        help="continue the prompt, without the chat template",
    )
    add("--max-tokens", type=int, help="the most new tokens for each prompt (256)")
    add("--temperature", type=float, help="0 takes the likeliest token")
    add("--top-k", type=int, help="draw from this many of the likeliest tokens")
    add("--top-p", type=float, help="draw from the likeliest that hold this probability")
    add("--repetition-penalty", type=float, help="above 1, it lowers tokens that have occurred")
    add("--seed", type=int, help="makes the draws repeat")
    add("--stop", action="append", help="a string at which a text ends; may be repeated")
    add("--keep-special-tokens", action="store_true", help="show them in the text")
    add("--weights", metavar="TYPE", help="round a float model's layers, as to int4")
    add("--group-size", type=int, help="the columns that share a scale, for --weights")
    add("--head", metavar="TYPE", help="round a float head, as to int8")
    add("--dtype", help="bfloat16 or float16")
    add("--cache-dtype", help="that type, or fp8_e4m3")
    add("--cache-tokens", type=int, help="the most tokens in the cache at a time")
    add("--max-batch", type=int, default=16, help="the most prompts that run together (16)")
    add(
        "--no-generation-config",
        dest="generation_config",
        action="store_false",
        help="leave out the model's own sampling settings",
    )
    add("--tokenizer", help="a folder or Hub name whose tokenizer and chat template to use")
    add("--revision", help="a branch, tag or commit on the Hub")


def _generate(arguments: argparse.Namespace) -> int:
    given = vars(arguments)
    piped = _read_stdin() if "-" in arguments.prompt else ""
    prompts: list[Any] = [piped if text == "-" else text for text in arguments.prompt]
    if arguments.system is not None:
        system = {"role": "system", "content": arguments.system}
        prompts = [[system, {"role": "user", "content": text}] for text in prompts]
    options = {name: given[name] for name in _FOR_LOAD}
    settings = {name: given[name] for name in _FOR_STREAM}
    device = f"cuda:{arguments.device}" if arguments.device.isdecimal() else arguments.device
    outline, place = _begin(arguments.model, device, **options)
    outline.intake.read(prompts, **settings)  # A slip should not have to wait for the weights.
    _print_in_order(outline.load(place).stream(prompts, **settings), len(prompts))
    return 0


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError("the prompt on stdin is not UTF-8 text: save it as that") from error


def _print_in_order(pieces: Iterable[Piece], count: int) -> None:
    """The first unfinished text appears as it is made, and the later ones wait for it."""
    waiting: list[deque[Piece]] = [deque() for _ in range(count)]
    current = 0
    for new in pieces:
        waiting[new.prompt].append(new)
        while current < count and waiting[current]:
            piece = waiting[current].popleft()
            _show(piece.text)
            if piece.finish is None:
                continue
            _show("\n")
            if piece.finish == "length":
                print("precast: the text was cut at --max-tokens or the context", file=sys.stderr)
            current += 1
            if current < count:
                _show("\n")


def _show(text: str) -> None:
    """A model's text must not steer a terminal, or fail for want of an encoding."""
    if sys.stdout.isatty():
        text = "".join(c for c in text if c in "\n\t" or unicodedata.category(c) != "Cc")
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
