"""A model's tensors under transformers' names, each read with its shape checked and ticked off."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._spec.errors import InputError, UnsupportedError, blaming_layer
from precast._weights import QuantizedWeight
from precast._weights.formats import weight_type
from precast._weights.parts import check_finite
from precast._weights.quantize import quantize
from precast.checkpoints._activation import Activation
from precast.llm._codes import Codes
from precast.llm._options import Options

log = logging.getLogger("precast")


class Matrix(NamedTuple):
    name: str
    weight: QuantizedWeight  # which has zeros for codes that are still in their file
    codes: Codes
    bias: NDArray[Any] | None = None
    inputs: Activation | None = None


class Stored(NamedTuple):
    """How large a tensor is."""

    name: str
    size: int  # bytes
    floats: int  # its elements, if they are plain floats
    is_kept: bool  # Zero points and indices may be left behind.


class Source(ABC):
    """Several threads may read from it at once."""

    def __init__(self, options: Options, dtype: str, names: Iterable[str]) -> None:
        self.dtype, self._options = dtype, options
        self._unread = set(names)
        self._first_warning = threading.Lock()

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def is_quantized(self, name: str) -> bool: ...

    @abstractmethod
    def stored(self) -> Iterable[Stored]: ...

    @abstractmethod
    def floats(self, name: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]: ...

    @abstractmethod
    def matrix(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        role: str = "layer",
        has_bias: bool = False,
        is_transposed: bool = False,
        may_leave_codes: bool = False,
    ) -> Matrix:
        """A layer [N, K] or a stack [E, N, K]. Floats are rounded as the options say for `role`.

        A quantised layer is never transposed, and keeps any bias that its writer gave it.
        """

    @property
    def rounds_head(self) -> bool:
        return self._options.head is not None

    def has_layer(self, name: str) -> bool:
        return self.has(f"{name}.weight") or self.has(name) or self.is_quantized(name)

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        values = self.floats(name, (size,)).astype(np.float32)
        check_finite(values, name)
        return values

    def least_bytes(self, is_harmless: Callable[[str], bool]) -> int:
        """The loaded weights take at least this."""
        types = (self._options.weights, self._options.head)
        float_bits = min((weight_type(name).bits for name in types if name), default=16)
        kept = (item for item in self.stored() if item.is_kept and not is_harmless(item.name))
        return sum(item.floats * float_bits // 8 if item.floats else item.size for item in kept)

    def warn_of_wide_inputs(self, cause: str) -> None:
        if self._first_warning.acquire(blocking=False):
            log.warning("Keeping 16-bit activations where the declared ones cannot run: %s", cause)

    def check_all_read(self, is_harmless: Callable[[str], bool]) -> None:
        """A tensor without a place is a part of the model that would silently be left out."""
        if left := sorted(name for name in self._unread if not is_harmless(name)):
            raise UnsupportedError(
                f"the checkpoint has tensors that a model of this config does not use, such as "
                f"{left[0]}: check that the config fits the files"
            )

    def _rounded(self, name: str, floats: NDArray[Any], role: str) -> QuantizedWeight:
        rounding = self._options.rounding_of(role)
        with blaming_layer(name):
            return quantize(floats, self.dtype) if rounding is None else rounding(floats)


def check_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise InputError(
            f"{name} has shape {list(found)}, but the config calls for {list(wanted)}: "
            "check that the config fits the files"
        )


def refuse_rounding_again(options: Options, form: str) -> None:
    if options.weights is not None:
        raise InputError(
            f"weights is {options.weights!r}, but the checkpoint is quantised already ({form}): "
            "leave it out, or load the float model"
        )
