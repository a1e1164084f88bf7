"""Finds the reader of a checkpoint's tensors."""

from typing import Any

from precast._spec.quantization import (
    Method,
    Settings,
    compressed_tensors,
    floats,
    integers,
    method_of,
    methods,
    own_form,
)
from precast.checkpoints._awq import Awq
from precast.checkpoints._bitnet import BitNet
from precast.checkpoints._bitsandbytes import Bitsandbytes
from precast.checkpoints._compressed_tensors import CompressedTensors
from precast.checkpoints._fp8 import Fp8
from precast.checkpoints._gptq import Gptq
from precast.checkpoints._modelopt import ModelOpt
from precast.checkpoints._mxfp4 import Mxfp4
from precast.checkpoints._own_form import OwnForm
from precast.checkpoints._reader import Reader
from precast.checkpoints._tensors import TensorSource

READERS: dict[type[Method], type[Reader[Any]]] = {
    integers.Awq: Awq,
    methods.BitNet: BitNet,
    methods.Bitsandbytes: Bitsandbytes,
    compressed_tensors.CompressedTensors: CompressedTensors,
    floats.Fp8: Fp8,
    integers.Gptq: Gptq,
    floats.ModelOpt: ModelOpt,
    methods.Mxfp4: Mxfp4,
    own_form.OwnForm: OwnForm,
}


def reader_of(settings: Settings, tensors: TensorSource) -> Reader[Any]:
    method = method_of(settings)
    return READERS[type(method)](method, tensors)
