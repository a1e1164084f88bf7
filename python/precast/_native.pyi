from collections.abc import Callable
from typing import Any, NoReturn

version: str

def has_exchange_api(array_type: type, /) -> bool: ...
def open_driver() -> tuple[int, int]:
    """CUDA's version, and the number of GPUs."""

def describe_device(ordinal: int, /) -> tuple[str, int, int, int]:
    """Its name, capability, SMs and bytes of L2."""

def raise_driver_failure(result: int, doing: str, /) -> NoReturn: ...
def evaluate(postfix: str, /) -> int: ...

class Sequence:
    def run(self, addresses: list[int], stream: int, /) -> None: ...

class Product:
    def scratch_bytes(self) -> int: ...
    def run(self, addresses: list[int], stream: int, /) -> None: ...

class Matrix:
    def __init__(
        self, address: int, dtype: int, shape: tuple[int, int], strides: tuple[int, int], /
    ) -> None: ...

class Pack:
    def __init__(self, path: bytes | None, /) -> None: ...
    def description(self) -> str: ...
    def checksum(self) -> int: ...
    def verify(self) -> None: ...
    def sequence(
        self,
        device: int,
        address_count: int,
        launches: list[tuple[int, list[tuple[int, int]], bool]],
        /,
    ) -> Sequence: ...
    def resolve(self, desc: dict[str, Any], /) -> tuple[str, int, int]:
        """The architecture, group size and block rows that would serve the weight."""

class Plan:
    def __init__(
        self,
        pack: Pack,
        desc: dict[str, Any],
        integer_sums: bool,
        schedule: str | None,
        split: int,
        /,
    ) -> None: ...
    def prepared_bytes(self) -> int: ...
    def prepare(
        self, addresses: dict[str, int], scale_dtype: int, prepared: int, stream: int, /
    ) -> None: ...
    def matmul(
        self,
        prepared: int,
        x: Any,
        bias: Any,
        out: Any,
        x_scale: Any,
        out_dtype: int,
        epilogue: tuple[int, Any, Any] | None,
        allocate: Callable[[tuple[int, ...], tuple[int, ...], Any], Any],
        dtypes: tuple[Any, ...],
        stream: int | None,
        /,
    ) -> Any: ...
    def matmul_matrices(
        self,
        prepared: int,
        x: Matrix,
        x_scale: Matrix | None,
        y: Matrix,
        epilogue: int,
        residual: Matrix | None,
        workspace: int,
        workspace_bytes: int,
        stream: int,
        /,
    ) -> None: ...
    def product(
        self,
        sizes: tuple[int, int, int],
        dtype: int,
        epilogue: int,
        operand_kind: int,
        bias_offset: int,
        /,
    ) -> Product: ...
    def explain(self, m: int, /) -> dict[str, Any]: ...
    def compare(
        self, y: int, m: int, bounds: int, m_period: int, n_period: int, report: int, stream: int, /
    ) -> None: ...
