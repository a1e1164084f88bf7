"""`Linear`: a module that holds a prepared weight, and saves the portable one."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from precast._arrays.host import as_int, to_numpy
from precast._operators.matmul.activations import activation_name
from precast._spec.dtypes import ACTIVATION_TYPES
from precast._spec.errors import InputError, PrecastError, UnsupportedError
from precast._weights import QuantizedWeight
from precast._weights.state import FORMAT, NAMES, REQUIRED
from precast.torch._binding import parts_of
from precast.torch._blank import USUAL, blank_weight
from precast.torch._float_layers import (
    check_replaceable,
    copy_hooks,
    is_transposed,
    weight_and_bias,
)
from precast.torch._layout import parse_layout
from precast.torch._module import PreparedModule
from precast.torch._operators import HALVES, _is_compiling, _operator, matmul
from precast.torch._preparing import prepare, reload
from precast.torch._pretrained_methods import adapt_transformers
from precast.torch._quantizing import quantize_tensor
from precast.torch._stand_in import StandIn, is_inside_forward, untraced
from precast.torch._state import for_pickle, from_numpy, from_pickle, from_state, to_state

log = logging.getLogger("precast")


@dataclass(frozen=True)
class Options:
    """Those of `prepare`. Without an activation type, the layer follows its float type."""

    activation: Any = None
    activation_group_size: int | None = None
    batch_invariant: bool = False
    dependent_launch: bool = False

    @classmethod
    def of(cls, given: dict[str, Any], besides: tuple[str, ...] = ()) -> Options:
        """`besides` has the names of any further options that the caller takes."""
        known = [*asdict(cls()), *besides]
        if unknown := given.keys() - known:
            raise InputError(f"{min(unknown)!r} is not an option: use {', '.join(known)}")
        return cls(**given)

    def resolved(self, weight: QuantizedWeight, dtype: torch.dtype) -> Options:
        if self.activation is not None:
            return replace(self, activation=activation_name(self.activation))
        if weight._parts.code_type.is_dense:
            return replace(self, activation=weight._parts.dtype)
        return replace(self, activation="float16" if dtype == torch.float16 else "bfloat16")


class Linear(PreparedModule[QuantizedWeight]):
    """`x @ W.T + bias` with a quantised W, for inference. A new layer's weight is all zeros.

    `dtype` is the float type of the model around it. `options` are those of `precast.prepare`:
    `activation`, `activation_group_size`, `batch_invariant` and `dependent_launch`.

    On a GPU, the buffer `prepared` is all that the weight takes there. That layout cannot be
    undone exactly, so the portable weight stays in host memory.
    """

    bias: nn.Parameter | None
    input_scale: Tensor | None

    _replaces_transposed = False  # whether the model takes `weight` for [K, N], as of a Conv1D
    _floats: Tensor | None = None  # see `_dequantized`

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        weight_dtype: str = "int4",
        group_size: int | None = USUAL,
        **options: Any,
    ) -> None:
        n, k = as_int(out_features, "out_features"), as_int(in_features, "in_features")
        if min(n, k) < 1:
            raise InputError(
                f"the layer has {k} inputs and {n} outputs: it needs 1 or more of each"
            )
        self._set_up(blank_weight(n, k, weight_dtype, group_size), device, dtype, options)
        if bias:
            zeros = self.prepared.new_zeros(n, dtype=self._dtype)
            self.bias = nn.Parameter(zeros, requires_grad=False)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        dtype: str = "int4",
        group_size: int | None = USUAL,
        *,
        device: Any = None,
        **options: Any,
    ) -> Linear:
        """Quantise a float layer, as `precast.quantize` does. By default it keeps its device.

        The new layer runs the same forward hooks. A layer that does more than multiply is refused.
        """
        check_replaceable(linear)
        values, bias = weight_and_bias(linear)
        if values.is_meta:
            n, k = values.shape
            place = bias is not None, device or "meta", values.dtype
            layer = cls(k, n, *place, weight_dtype=dtype, group_size=group_size, **options)
        else:
            weight = quantize_tensor(values, dtype, group_size)
            device = values.device if device is None else device
            layer = cls.from_weight(weight, bias, device, values.dtype, **options)
        layer._replaces_transposed = is_transposed(linear)
        copy_hooks(linear, layer)
        layer.train(linear.training)
        return layer

    @classmethod
    def from_weight(
        cls,
        weight: QuantizedWeight,
        bias: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        input_scale: Any = None,
        **options: Any,
    ) -> Linear:
        """A layer for any portable weight. `input_scale` is a static `x_scale`: one number."""
        if not isinstance(weight, QuantizedWeight):
            raise InputError(
                f"weight is a {type(weight).__name__}: pass a QuantizedWeight, or use from_linear"
            )
        layer = cls.__new__(cls)
        layer._set_up(weight, device, dtype, options)
        device = layer.prepared.device
        if bias is not None:
            values = from_numpy(to_numpy(bias, "bias").copy()).to(device, layer._dtype)
            if values.shape != (layer.out_features,):
                raise InputError(
                    f"bias has shape {list(values.shape)}: pass one of shape [{weight.shape[0]}]"
                )
            layer.bias = nn.Parameter(values, requires_grad=False)
        if input_scale is not None:
            scale = to_numpy(input_scale, "input_scale")
            if scale.size != 1 or not layer._quantizes_x():
                raise InputError(
                    f"input_scale has {scale.size} elements, and the activation type is "
                    f"{layer.activation}: pass one number, with an 8- or 4-bit activation type"
                )
            layer._keep_input_scale(float(scale.item()))
        return layer

    @property
    def weight(self) -> QuantizedWeight:
        """The portable weight. To change it, use `load_state_dict`.

        During a forward pass, the model's own code may also use it as the float matrix.
        """
        if _is_compiling() or is_inside_forward():
            return StandIn(self, self._replaces_transposed)
        return self._portable_weight()

    @property
    def activation(self) -> str:
        return parse_layout(self.layout).kind.activation

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self.bias)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        dtype, out_dtype = x.dtype, None
        if dtype not in self._input_dtypes and self._may_round(x):
            x, out_dtype = x.to(self._input_dtypes[-1]), dtype
        if bias is not None and bias.dtype is not dtype and dtype.itemsize > 1:
            bias = bias.to(dtype)
        if _is_compiling():  # Dynamo would take a tenth longer over each layer to trace `matmul`
            return _operator(x, self.prepared, self.layout, bias, self.input_scale, out_dtype)
        return matmul(
            x, self.prepared, self.layout, bias, x_scale=self.input_scale, out_dtype=out_dtype
        )

    def extra_repr(self) -> str:
        weight = self._outline()
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weight_dtype={weight.dtype!r}, "
            f"group_size={weight.group_size}, activation={self.activation!r}"
        )

    def _set_up(
        self, weight: QuantizedWeight, device: Any, dtype: Any, options: dict[str, Any]
    ) -> None:
        super().__init__()
        self._options = Options.of(options)
        self.register_parameter("bias", None)
        self.input_scale = None
        self._start(weight, device, dtype)
        self.out_features, self.in_features = weight.shape

    def _adopt(self, weight: QuantizedWeight, device: Any, dtype: torch.dtype) -> None:
        adapt_transformers()  # here, since every layer comes this way, an unpickled one too
        options = self._options.resolved(weight, dtype)
        prepared, self.layout = prepare(weight, device, **asdict(options))
        self.register_buffer("prepared", prepared, persistent=False)
        self._dtype = dtype
        self._portable = weight if prepared.is_cuda else None
        self._floats = None
        self._input_dtypes = HALVES if self._quantizes_x() else (getattr(torch, self.activation),)

    def _quantizes_x(self) -> bool:
        return ACTIVATION_TYPES[self.activation].bits < 16

    def _keep_input_scale(self, value: float) -> None:
        del self.input_scale
        self.register_buffer("input_scale", self.prepared.new_full((), value, dtype=torch.float32))

    def _portable_weight(self) -> QuantizedWeight:
        has_panels = parse_layout(self.layout).stacks is not None
        if self._portable is not None or self.prepared.is_meta or has_panels:
            return self._stored_weight()
        return QuantizedWeight._of(parts_of(self.prepared.clone(), self.layout))

    def _dequantized(self) -> Tensor:
        """The weight as floats on the layer's device, which are kept from their first use on."""
        if self._floats is None:
            untraced(self._keep_floats)
        return self._floats

    def _keep_floats(self) -> None:
        log.warning(
            "Keeping a float copy of a quantised weight %s, because the model does more with it "
            "than multiply. Naming its layer in skip would take less memory",
            [self.out_features, self.in_features],
        )
        with torch.inference_mode(False):
            values = torch.from_numpy(self._stored_weight().dequantize())
            self._floats = values.to(self.prepared.device, self._dtype)

    def _stored_weight(self) -> QuantizedWeight:
        """On the CPU it may share the memory of `prepared`, which a reload overwrites."""
        is_on_meta = self.prepared.is_meta and parse_layout(self.layout).form is not None
        if self._portable is not None or is_on_meta:
            return self._outline()
        return QuantizedWeight._of(parts_of(self.prepared, self.layout))

    def _outline(self) -> QuantizedWeight:
        """The weight's sizes and types, without the work of reading its values."""
        if self._portable is not None:
            return self._portable
        form = parse_layout(self.layout).form
        assert form is not None
        return QuantizedWeight._of(form.blank())

    def _serves(self, dtype: torch.dtype) -> bool:
        options = self._options.resolved(self._outline(), dtype)
        return bool(options.activation == self.activation)

    def _follow(self, device: torch.device, dtype: torch.dtype) -> None:
        if dtype != self._dtype:
            self._floats = None
        super()._follow(device, dtype)

    def _converted(self, tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
        if self.input_scale is not None and tensor is self.input_scale:  # which stays float32
            device = self.prepared.device
            return torch.ones_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
        return super()._converted(tensor, fn)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in to_state(self._stored_weight()._parts, self.prepared.device).items():
            destination[prefix + name] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = {
            name: state_dict.pop(prefix + name) for name in NAMES if prefix + name in state_dict
        }
        assign = local_metadata.get("assign_to_params_buffers", False)
        if missing := [prefix + name for name in REQUIRED if name not in state]:
            missing_keys += missing
            if state:  # even without `strict`, half a weight is an error
                error_msgs.append(
                    f"{', '.join(missing)} is missing: load a weight's tensors together"
                )
        else:
            try:
                self._load_weight(state, assign)
            except PrecastError as error:
                error_msgs.append(f"{prefix[:-1] or 'Linear'}: {error}")
                return
        # A graph that was captured without a static scale would not come to use it.
        may_grow = self.input_scale is None and (assign or not self.prepared.is_cuda)
        if may_grow and prefix + "input_scale" in state_dict and self._quantizes_x():
            self._keep_input_scale(1.0)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_weight(self, state: dict[str, Any], assign: bool) -> None:
        if not self._can_load(state[FORMAT], assign):
            return
        weight = QuantizedWeight._of(from_state(state))
        if weight.shape != (self.out_features, self.in_features):
            raise InputError(
                f"the weight has shape {list(weight.shape)}, but the layer needs "
                f"{[self.out_features, self.in_features]}: load it into a model of the same sizes"
            )
        if assign:
            self._adopt(weight, state[FORMAT].device, self._dtype)
        elif self.prepared.is_cuda:
            reload(self.prepared, self.layout, weight)
            self._portable = weight
        else:
            try:
                reload(self.prepared, self.layout, weight)
            except (InputError, UnsupportedError):  # another format. No graph holds its address
                self._adopt(weight, "cpu", self._dtype)
        if self._floats is not None:  # in place, since a captured graph may read it
            self._floats.copy_(torch.from_numpy(weight.dequantize()))

    def _for_pickle(self) -> Any:
        return for_pickle(self._stored_weight()._parts, self.prepared.is_meta)

    def _from_pickle(self, stored: Any) -> QuantizedWeight:
        return QuantizedWeight._of(from_pickle(stored))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_floats"}
