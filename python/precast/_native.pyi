from collections.abc import Callable
from typing import Any

version: str

def has_exchange_api(array_type: type, /) -> bool: ...

class Pack:
    def __init__(self, path: bytes | None, /) -> None: ...
    def description(self) -> str: ...
    def verify(self) -> None: ...

class Plan:
    def __init__(
        self,
        pack: Pack,
        dtype: str,
        n: int,
        k: int,
        group_size: int,
        group_offset: int,
        activation: int,
        device: int,
        options: int,
        schedule: str | None,
        split: int,
        /,
    ) -> None: ...
    def prepared_bytes(self) -> int: ...
    def prepare(
        self, codes: int, scales: int, scale_dtype: int, zeros: int, prepared: int, stream: int, /
    ) -> None: ...
    def matmul(
        self,
        prepared: int,
        x: Any,
        bias: Any,
        out: Any,
        allocate: Callable[[tuple[int, ...], tuple[int, ...], Any], Any],
        like: Any,
        stream: int | None,
        /,
    ) -> Any: ...
    def matmul_addresses(
        self,
        prepared: int,
        x: int,
        bias: int,
        y: int,
        m: int,
        k: int,
        dtype: int,
        workspace: int,
        workspace_bytes: int,
        stream: int,
        /,
    ) -> None: ...
    def explain(self, m: int, /) -> dict[str, Any]: ...
    def compare(
        self, y: int, m: int, bounds: int, m_period: int, n_period: int, report: int, stream: int, /
    ) -> None: ...
