"""One rank's part of a linear layer: from a checkpoint's tensors to its product. Needs no vLLM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from precast._operators.matmul.preparation import requested_kind
from precast._spec.errors import InputError, blaming_layer
from precast._weights import QuantizedWeight
from precast.integrations._fallback import declared_or_wide, why_slow
from precast.integrations.vllm._fusing import Shard, alternate, can_alternate, fuse
from precast.integrations.vllm._index import Index
from precast.integrations.vllm._rounding import Rounding
from precast.torch import matmul
from precast.torch._preparing import prepare_as, reload_as, request_like, resolve_device

PieceTensors = tuple[torch.Tensor, "torch.Tensor | None"]  # a prepared weight, and its input scale


class Cut(NamedTuple):
    """An axis of a checkpoint's matrix, and the run of it that a rank holds."""

    total: int
    start: int
    size: int

    @classmethod
    def of(cls, total: int, size: int, rank: int, world: int) -> Cut:
        """With fewer runs than ranks, as for key and value heads, neighbours hold the same one."""
        return cls(total, rank * (total // size) // world * size, size)

    def after(self, offset: int) -> slice:
        return slice(offset + self.start, offset + self.start + self.size)


class _Piece:
    """Rows that one kernel multiplies."""

    def __init__(self, weight: torch.Tensor, layout: str, rows: int, x_scale: Any) -> None:
        self.weight, self.layout, self.rows = _parameter(weight), layout, rows
        self.x_scale = None
        if x_scale is not None:
            self.x_scale = _parameter(torch.tensor(x_scale, device=weight.device))


def _parameter(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


class RankLinear:
    """It takes whole tensors and cuts what they stand for, so a cut may fall inside a group.

    `rows` has a cut for each shard that vLLM fuses. `sources` names the checkpoint's layers: one
    for each shard, or one for all, or two, of which each holds a run of them.

    The two shards of a layer that `is_gated` are a gate and its up projection, with no bias. Their
    rows alternate where they can, as `gated_matmul` needs, and `apply` sorts the product's columns.
    """

    def __init__(
        self,
        index: Index | Rounding,
        sources: Sequence[str],
        rows: Sequence[Cut],
        columns: Cut,
        *,
        device: Any,
        dtype: torch.dtype,
        warn: Callable[[str], None],
        batch_invariant: bool = False,
        is_gated: bool = False,
    ) -> None:
        self._index, self._sources, self._rows, self._columns = index, sources, rows, columns
        self._device, self._dtype, self._warn = resolve_device(device), dtype, warn
        self._batch_invariant, self._is_gated = batch_invariant, is_gated
        self.alternates = False
        self._arrived: dict[range, dict[str, torch.Tensor]] = {}
        self._shards: dict[int, Shard] = {}
        self.pieces: list[_Piece] = []

    def load(self, name: str, tensor: torch.Tensor, shards: range | None = None) -> None:
        """Takes a tensor, such as "qweight", that holds these shards, or else all of them.

        The last one prepares the layer, so only layers that are still arriving take more memory.
        Loading them all again overwrites the layer in place.
        """
        shards = range(len(self._rows)) if shards is None else shards
        source = self._source_of(shards)
        tensors = self._arrived.setdefault(shards, {})
        tensors[name] = self._index.keep(name, tensor, self._device)
        if tensors.keys() >= self._index.tensor_names(source):
            self._cut(source, self._arrived.pop(shards), shards)
        if len(self._shards) == len(self._rows):
            whole = [self._shards.pop(shard) for shard in range(len(self._rows))]
            alternates = self._is_gated and can_alternate(*whole)
            fused = [alternate(*whole)] if alternates else fuse(whole)
            with blaming_layer(source):
                if self.pieces:
                    self._overwrite(fused, alternates)
                else:
                    self.pieces = [self._prepare(shard) for shard in fused]
                    self.alternates = alternates

    def check_loaded(self) -> None:
        if self.pieces and not self._arrived and not self._shards:
            return
        missing = [
            f"{self._source_of(shards)}.{name}"
            for shards, tensors in self._arrived.items()
            for name in sorted(self._index.tensor_names(self._source_of(shards)) - tensors.keys())
        ]
        raise InputError(
            f"not all of {', '.join(missing or self._sources)} was loaded: Precast needs the "
            "checkpoint's own tensors, so use a load_format that reads them"
        )

    def tensors(self) -> list[PieceTensors]:
        return [(piece.weight, piece.x_scale) for piece in self.pieces]

    def apply(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        tensors: Sequence[PieceTensors] | None = None,
    ) -> torch.Tensor:
        """A caller that keeps the result of `tensors` elsewhere may pass it."""
        products, start = [], 0
        for piece, (weight, x_scale) in zip(self.pieces, tensors or self.tensors(), strict=True):
            own_bias = bias
            if bias is not None and len(self.pieces) > 1:
                own_bias = bias[start : start + piece.rows]
            products.append(matmul(x, weight, piece.layout, own_bias, x_scale=x_scale))
            start += piece.rows
        return self._joined(products)

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        """The transposed weight, which is the product with an identity matrix.

        A static input scale would round or clip the ones, so a scale of 1 takes its place.
        """
        identity = torch.eye(self._columns.size, dtype=self._dtype, device=self._device)
        products = []
        for piece in self.pieces:
            x_scale = None if piece.x_scale is None else torch.ones_like(piece.x_scale)
            product = matmul(identity, piece.weight, piece.layout, x_scale=x_scale, out_dtype=dtype)
            products.append(product)
        return self._joined(products)

    def _joined(self, products: list[torch.Tensor]) -> torch.Tensor:
        if self.alternates:
            products = [products[0][..., 0::2], products[0][..., 1::2]]
        return products[0] if len(products) == 1 else torch.cat(products, dim=-1)

    def _source_of(self, shards: range) -> str:
        return self._sources[min(shards.start, len(self._sources) - 1)]

    def _cut(self, source: str, tensors: dict[str, torch.Tensor], shards: range) -> None:
        weight, activation = self._index.read(source, tensors, self._device)
        shape = sum(self._rows[shard].total for shard in shards), self._columns.total
        if weight.shape != shape:
            raise InputError(
                f"layer {source!r} is {list(weight.shape)}, but the model needs {list(shape)}: "
                "check that config.json belongs to these files"
            )
        if self._columns.size != self._columns.total:
            weight = weight.take_columns(self._columns.after(0))
        offset = 0
        for shard in shards:
            cut = self._rows[shard]
            own = weight if cut.size == shape[0] else weight.take_rows(cut.after(offset))
            self._shards[shard] = Shard(own, activation)
            offset += cut.total

    def _prepare(self, shard: Shard) -> _Piece:
        weight, declared = shard

        def piece(activation: Any, group_size: int | None = None, x_scale: Any = None) -> _Piece:
            request = requested_kind(
                QuantizedWeight._of(weight.terms),
                activation,
                group_size,
                self._batch_invariant,
                dependent_launch=False,
            )
            tensor, layout = prepare_as(request, weight, self._device)
            return _Piece(tensor, layout, weight.shape[0], x_scale)

        if declared is None:
            return piece(self._dtype)
        return declared_or_wide(
            lambda: piece(declared.dtype, declared.group_size, declared.scale),
            lambda: piece(self._dtype),
            lambda error: self._warn(
                f"Precast keeps activations in {self._dtype}, not the checkpoint's "
                f"{declared.dtype}, since {error}"
            ),
            slowness=why_slow(declared.dtype, self._device),
        )

    def _overwrite(self, fused: Sequence[Shard], alternates: bool) -> None:
        rows = [shard.weight.shape[0] for shard in fused]
        if rows != [piece.rows for piece in self.pieces] or alternates != self.alternates:
            raise InputError(
                "the new shards do not fuse as the old ones did, since their column orders, types "
                "or input scales differ in another way: start the engine again"
            )
        for piece, (weight, activation) in zip(self.pieces, fused, strict=True):
            request = request_like(piece.layout, QuantizedWeight._of(weight.terms))
            reload_as(request, piece.weight, piece.layout, weight)
            if piece.x_scale is not None and activation is not None:
                piece.x_scale.copy_(torch.tensor(activation.scale))
