"""`FlashAtten` and its config, on `precast.attention`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import torch

from precast._operators.attention.call import attention
from precast._spec.dtypes import FLOAT_RESULTS, HALF_TYPES
from precast._spec.errors import InputError, UnsupportedError
from precast.bitblas._config import check_choice, positive
from precast.bitblas._matmul import Matmul, check_presence
from precast.bitblas._profile import milliseconds_per_call
from precast.bitblas._storage import TORCH_TYPES, check_type

_SWAPPED_KEYS = (0, 3, 2, 1)  # from the axes of one layout's K to the other's, in both directions


@dataclass(frozen=True)
class FlashAttenConfig:
    """What a `FlashAtten` computes. The fields, their order and their defaults are BitBLAS's."""

    batch: Any = None  # Only `profile_latency` reads it and `seq_len`.
    heads: Any = None
    kv_heads: int | None = None
    seq_len: Any = None
    dim: Any = None
    Q_dtype: str = "float16"
    K_dtype: str = "float16"
    V_dtype: str = "float16"
    Accu_dtype: str = "float32"
    Out_dtype: str = "float16"
    layout: str = "nnn"
    is_causal: bool = False

    def __post_init__(self) -> None:
        heads = positive(self.heads, "heads")
        positive(self.dim, "dim")
        if self.kv_heads is not None and heads % positive(self.kv_heads, "kv_heads"):
            raise InputError(f"kv_heads is {self.kv_heads}: pass a divisor of heads, {heads}")
        check_choice("Q_dtype", self.Q_dtype, HALF_TYPES)
        if not self.Q_dtype == self.K_dtype == self.V_dtype:
            raise UnsupportedError(
                f"Q_dtype, K_dtype and V_dtype are {self.Q_dtype}, {self.K_dtype} and "
                f"{self.V_dtype}: give them all one type"
            )
        check_choice("Out_dtype", self.Out_dtype, FLOAT_RESULTS)
        check_choice("layout", self.layout, ("nnn", "ntn"))


_CONFIG_FIELDS = frozenset(field.name for field in fields(FlashAttenConfig))


class FlashAtten:
    """`softmax(Q @ K.T / sqrt(dim)) @ V` for each head. The config's fields are attributes.

    The arguments after `name` steered BitBLAS's compiler, and have no effect.
    """

    BITBLAS_TRICK_DTYPE_MAP = Matmul.BITBLAS_TRICK_DTYPE_MAP
    workspace = None

    def __init__(
        self,
        config: FlashAttenConfig,
        name: str = "flashatten",
        target: Any = None,
        enable_tuning: bool = False,
        from_database: bool = False,
        backend: str = "tl",
    ) -> None:
        if not isinstance(config, FlashAttenConfig):
            raise InputError(
                f"config is a {type(config).__name__}: pass a precast.bitblas.FlashAttenConfig"
            )
        self.config, self.name = config, name
        self.target, self.backend = target, backend
        self.source_format, self.bit = self.BITBLAS_TRICK_DTYPE_MAP[config.Q_dtype]
        self.torch_output_dtype = TORCH_TYPES[config.Out_dtype]

    def __getattr__(self, name: str) -> Any:
        if name not in _CONFIG_FIELDS:
            raise AttributeError(f"precast.bitblas.FlashAtten has no attribute {name!r}")
        return getattr(self.config, name)

    def forward(self, Q: Any, K: Any, V: Any, output: Any = None) -> Any:
        """Each is [batch, seq_len, heads, dim], but K is [batch, dim, heads, seq_len] in "ntn"."""
        config = self.config
        self._check(Q, K, V, output)
        keys = K.permute(_SWAPPED_KEYS) if config.layout == "ntn" else K
        q, k, v = (tensor.detach().contiguous() for tensor in (Q, keys, V))
        if config.Out_dtype == config.Q_dtype:
            return attention(q, k, v, output, causal=config.is_causal)
        result = attention(q, k, v, causal=config.is_causal)
        return result.to(self.torch_output_dtype) if output is None else output.copy_(result)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def profile_latency(self, dynamic_symbolic_constraints: Any = None) -> float:
        """The milliseconds of a call on the current GPU, with random data."""
        config = self.config
        sizes = positive(config.batch, "batch"), positive(config.seq_len, "seq_len")
        shapes = self._shapes(*sizes, config.kv_heads or config.heads)

        def arguments_on(device: str) -> dict[str, Any]:
            options = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
            dtype = TORCH_TYPES[config.Q_dtype]
            return {name: torch.randn(shapes[name], dtype=dtype, **options) for name in "QKV"}

        return milliseconds_per_call(self.forward, arguments_on)

    def hardware_aware_finetune(
        self, topk: int = 20, target: Any = None, parallel_build: bool = True
    ) -> None:
        """Returns at once: there is nothing to tune."""

    def cleanup(self) -> None:
        """Returns at once: the operator holds no memory."""

    def _shapes(self, batch: int, tokens: int, kv_heads: int) -> dict[str, tuple[int, ...]]:
        config = self.config
        queries, values = ((batch, tokens, heads, config.dim) for heads in (config.heads, kv_heads))
        keys = tuple(values[axis] for axis in _SWAPPED_KEYS) if config.layout == "ntn" else values
        return {"Q": queries, "K": keys, "V": values, "output": queries}

    def _check(self, Q: Any, K: Any, V: Any, output: Any) -> None:
        config = self.config
        tensors = {"Q": Q, "K": K, "V": V} | ({} if output is None else {"output": output})
        for name, tensor in tensors.items():
            check_presence(tensor, name, True)
            type_name = config.Out_dtype if name == "output" else config.Q_dtype
            check_type(tensor, name, (TORCH_TYPES[type_name],))
            if tensor.ndim != 4:
                raise InputError(f"{name} has shape {list(tensor.shape)}: pass four axes")
        # BitBLAS's kernels read `heads` heads of K and V, whatever kv_heads says.
        kv_heads = V.shape[2] if V.shape[2] == config.kv_heads else config.heads
        shapes = self._shapes(Q.shape[0], Q.shape[1], kv_heads)
        for name, tensor in tensors.items():
            if tensor.shape != shapes[name]:
                raise InputError(
                    f"{name} has shape {list(tensor.shape)}: pass {list(shapes[name])}, "
                    f"as the config and its layout {config.layout!r} ask"
                )
