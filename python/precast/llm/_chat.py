"""A model's chat template, which comes with its files and so runs in Jinja's sandbox."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from precast._spec.errors import InputError
from precast.llm._tokenizer import Tokenizer, read_optional_json, read_text

FILES = ("chat_template.jinja", "chat_template.json")

_PRIVATE_CHARACTERS = range(0xE000, 0xF900)


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._source, self._tokenizer = source, tokenizer

    def encode(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> list[int]:
        """The tokens that ask for the next message.

        A message may spell a special token, which must not end its turn or start another. So each
        such place gets a mark, by which it is found again in the template's text.
        """
        used = set(self._source)
        _map_strings([messages, variables], used.update)
        mark = next((chr(code) for code in _PRIVATE_CHARACTERS if chr(code) not in used), None)
        if mark is None:
            raise InputError("the messages hold every private-use character: remove one")
        marked = _map_strings(messages, lambda text: self._before_special.sub(mark, text))
        parts = self._render(marked, variables).split(mark)
        return self._tokenizer.encode_chat("".join(parts), list(accumulate(map(len, parts[:-1]))))

    def _render(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        given = {**self._tokenizer.named_tokens, **usual, **variables, "messages": messages}
        try:
            return self._template.render(given)
        except Exception as error:  # A template's expressions can raise anything.
            raise InputError(
                f"the model's chat template failed ({error}): change the messages, or pass "
                "plain text with chat=False or --no-chat"
            ) from error

    @cached_property
    def _before_special(self) -> re.Pattern[str]:
        choices = "|".join(map(re.escape, self._tokenizer.special_texts))
        return re.compile(f"(?={choices})" if choices else "(?!)")

    @cached_property
    def _template(self) -> Template:
        """With the settings and functions that templates are written for in transformers."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        # The class's own methods would get around the sandbox's rule against changing things.
        environment.globals["dict"] = lambda *items, **named: dict(*items, **named)
        environment.globals["namespace"] = _namespace
        return environment.from_string(self._source)


def read_template(folder: Path, tokenizer: Tokenizer) -> ChatTemplate | None:
    if (path := folder / "chat_template.jinja").exists() or path.is_symlink():
        return ChatTemplate(read_text(path), tokenizer)
    stated = tokenizer.settings.get("chat_template")
    if stated is None:
        stated = read_optional_json(folder / "chat_template.json").get("chat_template")
    return stated_template(stated, tokenizer, folder)


def stated_template(stated: Any, tokenizer: Tokenizer, place: Path) -> ChatTemplate | None:
    if stated is None:
        return None
    if isinstance(stated, list):
        named = (item for item in stated if isinstance(item, dict))
        stated = next(
            (item.get("template") for item in named if item.get("name") == "default"), None
        )
    if not isinstance(stated, str):
        raise InputError(
            f"the chat_template in {place} is neither text nor a list with one named default: "
            "correct it"
        )
    return ChatTemplate(stated, tokenizer)


def _map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the text to train on, and changes none."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _PublicNamespace(Namespace):
    """Python and Jinja act on attributes with an underscore, so a template may set none."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


def _namespace(*items: Any, **named: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*items, **named).items():
        namespace[name] = value
    return namespace


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
