"""The supported methods by name, and those whose layers all have one scheme."""

from __future__ import annotations

from ..errors import UnsupportedError
from .compressed_tensors import CompressedTensors
from .floats import MXFP4, Fp8, ModelOpt
from .integers import Awq, Gptq, auto_round_layout
from .method import Inputs, Method, Weights
from .own_form import OwnForm
from .values import Settings

_BITSANDBYTES_BLOCK = 64  # transformers' size; each layer's tensors state their own


class BitNet(Method):
    def check(self) -> None:
        if self.settings.flag("use_rms_norm"):
            raise UnsupportedError(
                "use_rms_norm is not supported: it puts a norm inside each layer, "
                "so the plain product would be wrong"
            )

    def weights(self, scheme: Settings) -> Weights:
        return Weights("ternary", 2, block_rows=None)

    def inputs(self, scheme: Settings) -> Inputs:
        return Inputs("int8")


class Bitsandbytes(Method):
    def check(self) -> None:
        if self.settings.flag("load_in_8bit"):
            raise UnsupportedError("bitsandbytes' load_in_8bit is not supported, only 4-bit")

    def weights(self, scheme: Settings) -> Weights:
        is_nf4 = scheme.require("bnb_4bit_quant_type", among=("fp4", "nf4")) == "nf4"
        return Weights("nf4" if is_nf4 else "table4", 4, _BITSANDBYTES_BLOCK)


class Mxfp4(Method):
    def weights(self, scheme: Settings) -> Weights:
        return MXFP4


METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "bitnet": BitNet,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "precast": OwnForm,
}


def method_of(settings: Settings) -> Method:
    """The method whose tensors a checkpoint has. Only auto-round borrows another's."""
    if settings.method == "auto-round":
        return Awq(settings) if auto_round_layout(settings) == "gemm" else Gptq(settings)
    if settings.method not in METHODS:
        raise UnsupportedError(
            f"quant_method {settings.method!r} is not supported: "
            f"use a checkpoint in one of auto-round, {', '.join(METHODS)}"
        )
    return METHODS[settings.method](settings)
