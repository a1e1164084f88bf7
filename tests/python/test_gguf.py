"""GGUF files that the `gguf` package wrote, against that package's own values."""

import json
import shutil
import struct
import subprocess
import sys
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import precast
from precast import InputError, PrecastError, UnsupportedError, load_checkpoint
from precast._arrays.host import CHUNK_ELEMENTS
from support.gguf_files import (
    TYPES,
    documented_reordering,
    documented_types,
    in_llama_cpp_order,
    random_tensor,
    values_of,
    write,
    write_fp8_model,
)
from support.pages import python_blocks

SUPPORTED = documented_types()
ARRAYS = ("F32", "F64", "I8", "I16", "I32", "I64")
METADATA = {"llama.block_count": 1, "general.name": "café", "tokens": ["a", "bc"], "ids": [1, 2]}
NORM = np.arange(64, dtype=np.float32)
TENSORS = {
    "blk.0.ffn_down.weight": ("Q4_0", random_tensor("Q4_0", (3, 64))),
    "blk.0.ffn_norm.weight": NORM,
    "blk.0.ffn_up.weight": ("Q6_K", random_tensor("Q6_K", (2, 256))),
    "blk.0.ffn_up.bias": np.float32([1, 2]),
    "output.weight": ("Q8_0", random_tensor("Q8_0", (32, 32))),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def model(path):
    return write(path, TENSORS, METADATA)


@pytest.fixture
def parts(path):
    write(path, TENSORS, METADATA, split_max_tensors=2)
    return sorted(path.parent.iterdir())


def layer_of(path, type_name, data):
    return load_checkpoint(write(path, {"layer.weight": (type_name, data)}))["layer"]


def assert_whole(layers):
    assert list(layers) == ["blk.0.ffn_down", "blk.0.ffn_up", "output"]
    for name, weight in layers.items():
        type_name, data = TENSORS[f"{name}.weight"]
        assert_array_equal(weight.dequantize(), values_of(data, type_name), strict=True)
    assert layers.bias("blk.0.ffn_up").tolist() == [1, 2]
    assert layers.bias("output") is None
    assert layers.activation("output") is None
    assert_array_equal(layers.array("blk.0.ffn_norm.weight"), NORM, strict=True)
    assert layers.metadata["general.name"] == "café"
    assert layers.metadata["llama.block_count"] == 1


def overwrite(path, after, skip, layout, *values):
    """Changes the field that lies `skip` bytes beyond some text."""
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, content.index(after) + len(after) + skip, *values)
    path.write_bytes(content)


@pytest.mark.parametrize("shape", [(1, 256), (5, 768), (3, 4, 512)], ids=str)
@pytest.mark.parametrize("type_name", SUPPORTED)
def test_values_are_the_packages_own(path, type_name, shape):
    data = random_tensor(type_name, shape)
    weight = layer_of(path, type_name, data)
    assert (weight.shape, weight.dtype) == (shape, SUPPORTED[type_name][0])
    assert_array_equal(weight.dequantize(), values_of(data, type_name), strict=True)


def test_a_stack_that_is_decoded_in_several_steps(path):
    data = random_tensor("Q5_K", (3, CHUNK_ELEMENTS // 1024 + 1, 512))
    assert_array_equal(layer_of(path, "Q5_K", data).dequantize(), values_of(data, "Q5_K"))


@pytest.mark.parametrize("type_name", ["Q4_1", "Q5_0", "Q8_0", "MXFP4", "TQ1_0", "TQ2_0", "BF16"])
def test_a_layer_multiplies_and_is_saved(path, type_name):
    rng = np.random.default_rng(0)
    data = gguf.quantize(rng.standard_normal((6, 512), np.float32), TYPES[type_name])
    layer_of(path, type_name, data).save(saved := path.with_name("layer.safetensors"))
    x = rng.standard_normal((2, 512)).astype(ml_dtypes.bfloat16)
    ready = precast.prepare(precast.QuantizedWeight.load(saved), "cpu")
    right = x.astype(np.float64) @ values_of(data, type_name).T
    assert_allclose(precast.matmul(x, ready, out_dtype="float32"), right, atol=1e-4)


@pytest.mark.parametrize("type_name", SUPPORTED)
def test_the_page_moves_the_rows_of_q_and_k_back(path, type_name):
    original = random_tensor(type_name, (24, 512))
    stored = layer_of(path, type_name, in_llama_cpp_order(original, heads=3))
    restored = documented_reordering()(stored, heads=3)
    assert_array_equal(restored.dequantize(), values_of(original, type_name))


def test_the_pages_first_program(model, monkeypatch):
    model.rename(model.with_name("model-Q4_K_M.gguf"))
    monkeypatch.chdir(model.parent)
    exec(python_blocks("gguf.md")[0], names := {})
    assert (names["weight"].shape, names["architecture"]) == ((3, 64), "llama")


@pytest.mark.parametrize("name", [t.name for t in TYPES if t.name not in (*SUPPORTED, *ARRAYS)])
def test_other_types_are_refused_by_name(path, name):
    data = np.zeros((2, gguf.GGML_QUANT_SIZES[TYPES[name]][1]), np.uint8)
    layers = load_checkpoint(write(path, {"other.weight": (name, data)} | TENSORS))
    with pytest.raises(UnsupportedError, match=f"'other': its type {name} is not supported: use"):
        layers["other"]
    assert layers["output"].shape == (32, 32)


def test_a_type_that_the_package_does_not_know(model):
    overwrite(model, b"ffn_down.weight", 20, "<I", 213)
    layers = load_checkpoint(model)
    with pytest.raises(UnsupportedError, match="its type number 213 is not supported"):
        layers["blk.0.ffn_down"]
    assert layers["blk.0.ffn_up"].shape == (2, 256)


def test_what_is_not_a_layer(path):
    router = np.ones((4, 64), np.float32)
    layers = load_checkpoint(write(path, TENSORS | {"router.weight": router}))
    assert_array_equal(layers.array("router.weight"), router, strict=True)
    for name, advice in [
        ("router", r"use array\(.?'router.weight"),
        ("output.weight", "its layer is 'output'"),
        ("model.layers.0.mlp.up_proj", "names such as 'blk.0.ffn_down'"),
    ]:
        for lookup in (layers.__getitem__, layers.bias, layers.activation):
            with pytest.raises(KeyError, match=advice):
                lookup(name)
    with pytest.raises(UnsupportedError, match="Q8_0, so it is no plain array"):
        layers.array("output.weight")


def test_a_stacks_bias(path):
    bias = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensors = {"exps.weight": ("MXFP4", random_tensor("MXFP4", (2, 3, 32))), "exps.bias": bias}
    assert_array_equal(load_checkpoint(write(path, tensors)).bias("exps"), bias, strict=True)


def test_a_scale_beside_a_layer_is_never_dropped(path):
    layers = load_checkpoint(write(path, TENSORS | {"output.scale": np.float32([2])}))
    with pytest.raises(UnsupportedError, match="its tensor 'scale' is not supported"):
        layers["output"]


@pytest.mark.parametrize("type_name", SUPPORTED)
def test_values_that_are_not_finite(path, type_name):
    data = random_tensor(type_name, (2, 256))
    data[1] = 0xFF
    with pytest.raises(InputError, match=r"layer 'layer': .*model.gguf is damaged: download"):
        layer_of(path, type_name, data)


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_alignments(path, alignment):
    assert_whole(load_checkpoint(write(path, TENSORS, METADATA, alignment)))


@pytest.mark.parametrize("name", ["model.gguf", "MODEL.GGUF", "sha256-6a07"])
def test_a_file_of_any_name_among_another_models_files(model, name):
    write_fp8_model(model.parent)
    assert_whole(load_checkpoint(model.rename(model.with_name(name))))
    assert list(load_checkpoint(model.parent)) == ["fp8"]


def test_a_folder(model):
    (model.parent / "config.json").write_text(json.dumps({"model_type": "llama"}))
    assert_whole(load_checkpoint(model.parent))
    shutil.copy(model, model.with_name("other.gguf"))
    with pytest.raises(InputError, match=r"several GGUF models \(model.gguf, other.gguf\): pass"):
        load_checkpoint(model.parent)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_gives_the_whole_model(path, small_first_shard):
    write(path, TENSORS, METADATA, split_max_tensors=2, small_first_shard=small_first_shard)
    files = list(path.parent.iterdir())
    assert len(files) == 3 + small_first_shard
    for place in (*files, path.parent):
        assert_whole(load_checkpoint(place))


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_part(parts, lost):
    parts[lost].unlink()
    with pytest.raises(InputError, match=f"{parts[lost].name} is missing: download all 3 parts"):
        load_checkpoint(parts[lost - 1])


def test_a_renamed_part(parts, path):
    with pytest.raises(InputError, match=r"one of 3 parts.*model-00001-of-00003.gguf"):
        load_checkpoint(parts[0].rename(path))


def test_a_part_in_the_wrong_place(parts):
    shutil.copy(parts[2], parts[1])
    with pytest.raises(InputError, match=r"00002-of-00003.gguf is not part 2 of 3"):
        load_checkpoint(parts[0])


def test_parts_of_different_splits(parts, path):
    first = parts[0].read_bytes()
    write(path, dict(reversed(TENSORS.items())), split_max_tensors=2)
    parts[0].write_bytes(first)
    with pytest.raises(InputError, match="different models or splits: download"):
        load_checkpoint(parts[0])


def test_a_file_that_is_cut_anywhere(model):
    content = model.read_bytes()
    for length in (*range(600), *range(600, len(content), 97), len(content) - 1):
        model.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"model.gguf is truncated.*ownload it again"):
            load_checkpoint(model)


def test_a_truncated_part(parts):
    parts[2].write_bytes(parts[2].read_bytes()[:-1])
    with pytest.raises(InputError, match=r"00003.gguf is truncated: .* output.weight ends at"):
        load_checkpoint(parts[0])


@pytest.mark.parametrize("count", [5 * 10**7, 2**31, 2**62, 2**64 - 1])
@pytest.mark.parametrize(
    ("after", "skip"),
    [
        (b"GGUF", 4),  # tensors
        (b"GGUF", 12),  # keys
        (b"GGUF", 20),  # a key's bytes
        (b"general.name", 4),  # a string's bytes
        (b"tokens", 8),  # strings in an array
        (b"tokens", 16),  # the bytes of one of those
        (b"ids", 8),  # numbers in an array
        (b"output.weight", 0),  # axes
        (b"output.weight", 4),  # columns
        (b"output.weight", 12),  # rows
        (b"output.weight", 24),  # an offset
    ],
)
def test_no_count_causes_a_large_allocation(model, after, skip, count):
    load_checkpoint(model)  # so that no import is counted
    overwrite(model, after, skip, "<Q", count)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"(damaged|truncated).*ownload it again"):
            dict(load_checkpoint(model))
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_a_header_past_the_limit_in_a_file_that_has_room(model):
    overwrite(model, b"general.name", 4, "<Q", 10**8)
    with model.open("r+b") as file:
        file.truncate(2 * 10**8)
    with pytest.raises(InputError, match="it claims over 100 MB"):
        load_checkpoint(model)


def test_random_damage_to_a_header_raises_only_our_errors(model):
    content, rng, refused = model.read_bytes(), np.random.default_rng(0), 0
    header_bytes = gguf.GGUFReader(model).data_offset
    for place in rng.integers(header_bytes, size=1500):
        model.write_bytes(content[:place] + rng.bytes(1) + content[place + 1 :])
        try:
            layers = load_checkpoint(model)
            for name in layers:
                layers[name], layers.bias(name)
        except PrecastError:
            refused += 1
    assert refused > 750


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ((b"", 0, "8s", b"version "), InputError, "a Git LFS pointer: download"),
        ((b"", 0, "4s", b"tjgg"), InputError, "not a GGUF file: download"),
        ((b"GGUF", 0, "<I", 1), UnsupportedError, "version 1 of GGUF"),
        ((b"ffn_down.weight", 12, "<Q", 1), InputError, "does not start where blk.0.ffn_down"),
        ((b"ffn_down.weight", 4, "<Q", 65), InputError, "not whole blocks of Q4_0"),
        ((b"blk.0.ffn_", 0, "4s", b"norm"), InputError, "two tensors named"),
        ((b"tokens", 4, "<I", 9), InputError, "neither numbers nor strings"),
    ],
)
def test_headers_that_are_refused(model, change, error, message):
    overwrite(model, *change)
    with pytest.raises(error, match=message):
        load_checkpoint(model)


def test_files_that_are_refused(path):
    with pytest.raises(InputError, match=r"model.gguf cannot be read: No such file"):
        load_checkpoint(path)
    with pytest.raises(UnsupportedError, match="big-endian: use"):
        load_checkpoint(write(path, TENSORS, endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(UnsupportedError, match="an adapter, not a model: merge"):
        load_checkpoint(write(path, TENSORS, {"general.type": "adapter"}))
    with pytest.raises(InputError, match="no quantised or 16-bit matrix"):
        load_checkpoint(write(path, {"output.weight": np.ones((2, 32), np.float32)}))


def test_a_file_that_changes_after_it_was_opened(model):
    layers = load_checkpoint(model)
    write(model, {"first.weight": NORM} | TENSORS, METADATA)
    with pytest.raises(InputError, match="has changed since it was opened: load it again"):
        layers["output"]


def test_only_a_gguf_file_needs_the_package(model):
    program = """if True:
        import sys
        sys.modules["gguf"] = None
        import precast
        print(len(precast.load_checkpoint(sys.argv[1])) > 0)
        precast.load_checkpoint(sys.argv[2])
    """
    command = [sys.executable, "-c", program, write_fp8_model(model.parent), model]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "True\n"
    assert "UnsupportedError: reading" in result.stderr
    assert "run `pip install 'gguf>=0.19'`" in result.stderr
