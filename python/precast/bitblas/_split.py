"""`MatmulWithSplitK` and its config. Precast's kernels choose how to split K by themselves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from precast._spec.errors import InputError
from precast.bitblas._config import MatmulConfig, positive
from precast.bitblas._matmul import Matmul


@dataclass(frozen=True)
class MatmulConfigWithSplitK(MatmulConfig):
    k_split: int = 1  # which has no effect

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "k_split", positive(self.k_split, "k_split"))


class MatmulWithSplitK(Matmul):
    """The same product as `Matmul`'s, of the same weights."""

    config: MatmulConfigWithSplitK

    def __init__(
        self,
        config: MatmulConfigWithSplitK,
        name: str = "matmul",
        target: Any = None,
        enable_tuning: bool = True,
        from_database: bool = False,
    ) -> None:
        if not isinstance(config, MatmulConfigWithSplitK):
            raise InputError(
                f"config is a {type(config).__name__}: "
                "pass a precast.bitblas.MatmulConfigWithSplitK"
            )
        super().__init__(config, name, target, enable_tuning, from_database)

    @property
    def k_split(self) -> int:
        return self.config.k_split
