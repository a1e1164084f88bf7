from collections.abc import Callable
from typing import Any

version: str
CPU: int

def has_exchange_api(array_type: type, /) -> bool: ...
def open_driver() -> tuple[int, int]:
    """CUDA's version, and the number of GPUs."""

def describe_device(ordinal: int, /) -> tuple[str, int, int, int]:
    """Its name, capability, SMs and bytes of L2."""

def device_uuid(ordinal: int, /) -> bytes: ...
def describe_cpu() -> tuple[int, int, int, str]: ...
def current_ordinal() -> int: ...
def resolve(pack: Pack, desc: dict[str, Any], /) -> tuple[str, int, int]: ...

class Device:
    def __init__(self, ordinal: int, /) -> None: ...
    def allocate(self, size: int, /) -> int: ...
    def free(self, address: int, /) -> None: ...
    def free_bytes(self) -> int: ...
    def allocate_pinned(self, size: int, /) -> int: ...
    def free_pinned(self, address: int, /) -> None: ...
    def upload(self, to: int, source: int, size: int, stream: int, /) -> None: ...
    def download(self, to: int, source: int, size: int, stream: int, /) -> None: ...
    def copy(self, to: int, source: int, size: int, stream: int, /) -> None: ...
    def fill(self, to: int, byte: int, size: int, stream: int, /) -> None: ...
    def create_stream(self) -> int: ...
    def synchronize(self, stream: int, /) -> None: ...

class Event:
    def __init__(self, device: Device, /) -> None: ...
    def record(self, stream: int, /) -> None: ...
    def wait(self) -> None: ...

class Graph:
    def __init__(self, device: Device, stream: int, launch: Callable[[], None], /) -> None: ...
    def replay(self) -> None: ...
    def microseconds(self) -> float: ...

class Parameters:
    def __init__(
        self, operands: list[tuple[str, bool, int, int]], scalars: list[tuple[str, bool]], /
    ) -> None:
        """An operand has whether it is an output, and a bit for each axis that varies. Last is
        the number of axes at which an array gets a first axis of 1 too, or -1.

        A scalar has whether it is a float.
        """

class Binding:
    """`values` has the operands in the signature's order, and then the scalars."""

    def __init__(
        self,
        pack: Pack,
        row: int,
        parameters: Parameters,
        device: int,
        sizes: dict[str, int],
        pinned: int | None,
        offers_prepared: bool,
        is_flat: bool,
        winners: list[tuple[tuple[int, ...], int]],
        failed: list[int],
        /,
    ) -> None: ...
    def run_on_cpu(self, values: list[Any], team: int, /) -> None: ...
    def decide(self, values: list[Any] | None, /) -> tuple[int, str, int | None, int] | None:
        """The variant, the origin of that choice, its record, and the bytes of the workspace."""

    def run(
        self, values: list[Any], workspace: int, workspace_bytes: int, stream: int, /
    ) -> None: ...

class Caller:
    def __init__(self, parameters: Parameters, /) -> None: ...
    def binding_for(self, values: list[Any], bind: Callable[..., Binding], /) -> Any: ...
    def call(
        self,
        values: list[Any],
        bind: Callable[..., Binding],
        allocate: Callable[[tuple[int, ...], tuple[int, ...], Any], Any],
        dtypes: tuple[Any, ...],
        stream: int | None,
        /,
    ) -> Any: ...

class Matrix:
    def __init__(
        self, address: int, dtype: int, shape: tuple[int, int], strides: tuple[int, int], /
    ) -> None: ...

class Model:
    def __init__(self, path: bytes, device: int, cpu_capability: int, /) -> None: ...
    def describe(self) -> dict[str, Any]: ...
    def size(self, inputs: list[tuple[int, tuple[int, ...]]], /) -> tuple[list[int], list[int]]:
        """From each input's dtype and shape, the dimensions and each stage's workspace."""

    def run(
        self,
        stage: int,
        dimensions: list[int],
        ports: list[int],
        workspace: int,
        workspace_bytes: int,
        stream: int,
        /,
    ) -> None: ...

class Pack:
    def __init__(self, path: bytes | None, /) -> None: ...
    def format_version(self) -> int: ...
    def checksum(self) -> int: ...
    def description(self) -> bytes: ...
    def operator_table(self) -> bytes: ...
    def add_operators(self, table: bytes, /) -> None: ...
    def verify(self) -> None: ...

class Plan:
    def __init__(
        self,
        pack: Pack,
        desc: dict[str, Any],
        integer_sums: bool,
        schedule: str | None,
        split: int,
        winners: list[tuple[int, str, int]],
        failed: list[str],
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
    def explain(self, m: int, /) -> dict[str, Any]: ...
    def estimates(self, m: int, /) -> list[tuple[str, int, float]]:
        """Each schedule and split that it may choose, with the model's nanoseconds."""

    def compare(
        self, y: int, m: int, bounds: int, m_period: int, n_period: int, report: int, stream: int, /
    ) -> None: ...
