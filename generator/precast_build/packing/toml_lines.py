"""Finds the line of a key in a valid TOML text, which the TOML library does not tell."""

from __future__ import annotations

import re
from collections.abc import Iterator

_STRINGS = (
    r'"""(?:\\.|[^\\])*?"{3,5}',
    r"'''.*?'{3,5}",
    r'"(?:\\.|[^"\\])*"',
    r"'[^']*'",
)
_TOKEN = re.compile("|".join([*_STRINGS, r"#[^\n]*", r"[\w-]+", r"[][{}=,\n]"]), re.DOTALL)


def line_of(text: str, key: str) -> int | None:
    """The line of a key such as `operator[0].cases[2].m`, or of the nearest that encloses it."""
    wanted = _comparable(key)
    best, line = "", None
    for place, number in _places(text):
        place = _comparable(place)
        is_around = wanted == place or wanted.startswith((f"{place}.", f"{place}["))
        if is_around and len(place) > len(best):
            best, line = place, number
    return line


def _comparable(key: str) -> str:
    """Letter case makes no difference to a catalog's keys."""
    return key.lower().replace(" ", "")


def _places(text: str) -> Iterator[tuple[str, int]]:
    """Every table, key and item of a list, with its line."""
    table, counts = "", dict[str, int]()  # the open table, and the last index of each [[list]]
    around: list[tuple[str, int | None]] = []  # the open brackets' places; a list has its index
    words: list[str] = []  # of the key or the header that is being read
    header_brackets, place, expects_key, line = 0, "", True, 1
    for found in _TOKEN.finditer(text):
        token = found[0]
        if token == "\n":
            expects_key = expects_key or not around
        elif token.startswith("#"):
            pass
        elif expects_key and token == "[":
            header_brackets += 1
        elif expects_key and token == "]":
            if header_brackets:
                table = _table_place(words, counts, is_list=header_brackets == 2)
                yield table, line
            words, header_brackets = [], 0
        elif token in ("]", "}"):
            around.pop()
            expects_key = False
        elif token == ",":
            outer, index = around[-1]
            expects_key = index is None
            if index is not None:
                around[-1] = outer, index + 1
        elif token == "=":
            place = ".".join(filter(None, [around[-1][0] if around else table, *words]))
            yield place, line
            words, expects_key = [], False
        elif expects_key:
            words.append(token.strip("\"'"))
        else:
            if around and around[-1][1] is not None:
                place = "{}[{}]".format(*around[-1])
                yield place, line
            if token in ("[", "{"):
                around.append((place, 0 if token == "[" else None))
                expects_key = token == "{"
        line += token.count("\n")


def _table_place(words: list[str], counts: dict[str, int], is_list: bool) -> str:
    place = ""
    for number, word in enumerate(words, 1):
        place = f"{place}.{word}" if place else word
        if is_list and number == len(words):
            counts[place] = counts.get(place, -1) + 1
        if place in counts:
            place += f"[{counts[place]}]"
    return place
