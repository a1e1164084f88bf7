"""GGUF files that the `gguf` package writes, and the tables and programs of their page."""

import json
import math

import gguf
import numpy as np

from precast._arrays.host import E4M3
from precast._arrays.safetensors import write_safetensors
from support import ROOT
from support.pages import python_blocks

TYPES = gguf.GGMLQuantizationType


def values_of(data, type_name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, TYPES[type_name])


def random_tensor(type_name, shape, seed=0):
    """Random bytes whose values are all finite, so that every bit of a block is tried."""
    columns, block_bytes = gguf.GGML_QUANT_SIZES[TYPES[type_name]]
    count = math.prod(shape) // columns
    blocks = np.random.default_rng(seed).integers(0, 256, (2 * count + 8, block_bytes), np.uint8)
    if type_name == "TQ2_0":  # whose field 3 is no ternary value
        blocks[:, :-2] &= ~(blocks[:, :-2] >> 1 & 0x55)
    if type_name == "MXFP4":  # whose exponent 255 is NaN
        blocks[:, 0] %= 255
    is_finite = np.isfinite(values_of(blocks, type_name)).all(axis=1)
    return blocks[is_finite][:count].reshape(*shape[:-1], -1)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(path, tensors, metadata=(), alignment=None, **options):
    """Each tensor is an array, or a type's name with its bytes. Gives `path`."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=TYPES[tensor[0]])
        else:
            writer.add_tensor(name, tensor)
    finish(writer)
    return path


def write_fp8_model(folder):
    """A safetensors checkpoint of one layer, to lie beside a GGUF file. Gives `folder`."""
    tensors = {"fp8.weight": np.ones((2, 32), E4M3), "fp8.weight_scale": np.float32([1])}
    write_safetensors(folder / "model.safetensors", tensors, {})
    config = {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def in_llama_cpp_order(matrix, heads):
    """A q or k projection of transformers' Llama, with the halves of each head interleaved."""
    first, second = np.split(matrix.reshape(heads, -1, matrix.shape[-1]), 2, axis=1)
    return np.stack([first, second], axis=2).reshape(matrix.shape)


def documented_reordering():
    """The page's function that undoes `in_llama_cpp_order`."""
    (program,) = [block for block in python_blocks("gguf.md") if block.startswith("import numpy")]
    exec(program, names := {})
    return names["in_transformers_order"]


def documented_types():
    """The other cells of each row in the page's table of types, by the type's name."""
    section = (ROOT / "docs" / "gguf.md").read_text().split("## Types")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]
    return {name: cells for name, *cells in rows}
