"""The model that `load` returns."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._spec.errors import InputError, blaming
from precast.llm._buffers import PAGE_SIZE, Capacity, Size, bytes_for, pages_for
from precast.llm._description import Decoder
from precast.llm._intake import Intake
from precast.llm._layers import Weights
from precast.llm._place import Place
from precast.llm._prompts import is_one_prompt
from precast.llm._scheduler import Piece, Scheduler, capacity_for
from precast.llm._steps import Steps

_LOGITS_AT_ONCE = 256  # rows


class Model:
    """A decoder with its tokenizer. Calls may overlap, and each then has a cache of its own."""

    def __init__(
        self, decoder: Decoder, weights: Weights, place: Place, intake: Intake, max_batch: int
    ) -> None:
        self._decoder, self._weights, self._place = decoder, weights, place
        self._intake, self._max_batch = intake, max_batch
        self._idle: deque[Steps] = deque(maxlen=1)  # the last call's, with their cache and graphs

    @property
    def device(self) -> str:
        return self._place.name

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its new text may have together."""
        return self._intake.context

    def generate(self, prompts: Any, **settings: Any) -> Any:
        """The new text for one prompt, or a list of texts for a list. See `stream` for settings."""
        pieces = self.stream(prompts, **settings)
        is_one = is_one_prompt(prompts)
        texts = [io.StringIO() for _ in range(1 if is_one else len(prompts))]
        for piece in pieces:
            texts[piece.prompt].write(piece.text)
        return texts[0].getvalue() if is_one else [text.getvalue() for text in texts]

    def stream(
        self,
        prompts: Any,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        stop_tokens: Sequence[int] | None = None,
        chat: bool | None = None,
        template_variables: Mapping[str, Any] | None = None,
        keep_special_tokens: bool = False,
    ) -> Iterator[Piece]:
        """A piece for each new token, with its `prompt`'s number, `token`, `text` and `finish`.

        A prompt is a string, a list of messages or a list of token ids. Every prompt is checked
        before this returns. A setting that is left out has the model's own value.

        Args:
            max_tokens: The most new tokens for each prompt. Left out, it is 256 or what fits.
            temperature: 0 takes the likeliest token. This and the next three are as in `sample`.
            seed: Prompt i draws with `seed + i`. Left out, it is random.
            stop: Strings at which a text ends. They are not a part of it.
            stop_tokens: The ids at which a text ends, in place of the model's.
            chat: Whether a string is a user's message. Left out, it is if there is a template.
            template_variables: More values for the chat template, such as `enable_thinking`.
            keep_special_tokens: Whether the text shows special tokens.
        """
        requests, sampling = self._intake.read(
            prompts,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop=stop,
            stop_tokens=stop_tokens,
            chat=chat,
            template_variables=template_variables,
            keep_special_tokens=keep_special_tokens,
        )
        if not requests:
            return iter(())
        limits = self._max_batch, self._intake.cache_tokens, self._place.step_tokens
        steps = self._steps_for(capacity := capacity_for(requests, *limits))
        return self._pieces(Scheduler(steps, requests, sampling, capacity), steps)

    def _pieces(self, scheduler: Scheduler, steps: Steps) -> Iterator[Piece]:
        """After an error the buffers are in doubt, and are not kept."""
        with suppress(GeneratorExit):
            yield from scheduler.pieces()
        steps.settle()
        self._idle.append(steps)

    def encode(
        self,
        prompt: Any,
        *,
        chat: bool | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids that the model reads for one prompt."""
        with blaming("prompt"):
            return list(self._intake.encoder.encode(prompt, chat, template_variables).ids.tolist())

    def logits(self, prompt: Any) -> NDArray[np.float32]:
        """The logits [tokens, vocabulary] after each token of one prompt."""
        ids = self.encode(prompt)
        with blaming("prompt"):
            self._intake.check_fit(len(ids), 0)
        chunk, pages = min(len(ids), _LOGITS_AT_ONCE), pages_for(len(ids))
        # A step has logits for each of its sequences. All but the first are empty here, and each
        # points at another token of that one.
        room = Capacity(chunk, chunk, pages, pages).rounded(with_pages=False)
        if bytes_for(self._decoder, self._weights, room) > self._place.room():
            self._idle.clear()  # which frees the last call's cache
            self._check_room(room)
        steps = Steps(self._decoder, self._weights, self._place, room)
        size = Size(room.tokens, room.sequences, room.tokens, room.width)
        logits = np.empty((len(ids), self._decoder.vocabulary), np.float32)
        for start in range(0, len(ids), chunk):
            count = len(tokens := ids[start : start + chunk])
            inputs = (step := steps.open(size, None)).inputs
            inputs.fresh[:count], inputs.query_starts[1:] = tokens, count
            inputs.last_tokens[:count] = np.arange(count)
            inputs.sources[:count] = np.arange(count) + steps.buffers.output_rows
            inputs.page_table[0, :pages], inputs.lengths[0] = np.arange(pages), start + count
            steps.start(step)
            steps.read_logits(step, logits[start : start + count])
        return logits

    def _steps_for(self, capacity: Capacity) -> Steps:
        """New buffers are somewhat larger where there is room, so that later calls fit them too."""
        ample = capacity.rounded(with_pages=True)
        with suppress(IndexError):
            kept = self._idle.pop()
            if kept.buffers.capacity.holds(capacity):
                return kept
            ample |= kept.buffers.capacity
            del kept  # which frees its memory
        if bytes_for(self._decoder, self._weights, ample) > self._place.room():
            self._check_room(ample := capacity.rounded(with_pages=False))
        return Steps(self._decoder, self._weights, self._place, ample)

    def _check_room(self, capacity: Capacity) -> None:
        size, room = bytes_for(self._decoder, self._weights, capacity), self._place.room()
        if size > room:
            raise InputError(
                f"a cache of {capacity.pages * PAGE_SIZE} tokens and a step's buffers take "
                f"{size / 2**30:.2f} GiB, and {self.device} has room for {room / 2**30:.2f}: "
                "lower max_tokens or cache_tokens, or shorten the prompts"
            )

    def __repr__(self) -> str:
        layers, dtype = len(self._decoder.blocks), self._weights.dtype
        return (
            f"<decoder of {layers} layers in {dtype} on {self.device}, for {self.context} tokens>"
        )
