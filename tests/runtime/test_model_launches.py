"""Model files on the fake driver, which computes only the kernel `twice`."""

from dataclasses import replace

import numpy as np
import pytest

from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from precast_build.spec.model_graph import Call, View
from support import fake_cupy
from support.machine import AMPERE, BLACKWELL
from support.model_graphs import BATCH, CHECK_CATALOG, Sketch, classifier, doubling
from support.routine_packs import LINEAR, routine, template, variant, with_operators

LOAD = """
import ctypes, threading
model = precast.load_model("model.precast", "cuda:0")
allocated = ctypes.CDLL("libcuda.so.1").fake_allocated_bytes
x = np.arange(20, dtype=np.float32).reshape(5, 4)
"""
X = 1 << 40


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.precast"


def test_host_arrays_go_to_the_gpu_and_back(run, model_pack, path):
    doubling(times=5).write(path, model_pack)
    program = """
assert (model(x) == 32 * x).all() and model.device == "cuda:0"
before = allocated()
assert all((y == 32 * x[:n]).all() for n, y in zip((1, 5, 3), model.map(x[:n] for n in (1, 5, 3))))
assert allocated() == before
print(model.arena_bytes(np.ones((64, 4), np.float32)))
"""
    words, launches = run(LOAD + program)
    assert (words, len(launches)) == ([str(2 * 1024 + 256)], 4 * 5)


def test_a_call_at_new_sizes_can_be_captured(run, model_pack, path):
    doubling(times=3).write(path, model_pack)
    program = """
there, results = lane.upload(x), []
captured = lane.capture(lambda: results.append(model(there)))
assert (results[0].get() == 8 * x).all()
print(captured.graph.microseconds(), lane.stream.handle)
"""
    (microseconds, stream), launches = run(LOAD + program)
    assert float(microseconds) == pytest.approx(3 * 11)
    assert {launch.stream for launch in launches} == {int(stream)}


def test_a_check_raises_outside_a_capture_and_is_told_to_stop_within_one(run, path):
    (catalog := path.with_suffix(".toml")).write_text(CHECK_CATALOG)
    sketch = Sketch(BATCH)
    sketch.check("first", sketch.input("flags", "batch", dtype="bool"), "a flag is set")
    sketch.output("first", "batch")
    sketch.write(path, build_pack(load_catalog(catalog), []), targets=["cuda"])
    program = """
@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64))
def copy(kernel, arguments):
    ctypes.memmove(arguments[1], arguments[0], arguments[2])
    return False

ctypes.CDLL("libcuda.so.1").fake_imitate(copy)
with pytest.raises(precast.InputError, match="model.precast, node first: a flag is set"):
    model(np.arange(150) == 149)
assert not model(np.zeros(150, bool)).any()
there = lane.upload(np.ones(3, bool))
lane.capture(lambda: model(there))
"""
    assert [launch.arguments[-1] for launch in run(LOAD + program)[1]] == [0, 0, 1]


def test_stages_on_both_devices(run, model_pack, path):
    classifier().write(path, model_pack, cuts=["hidden", "doubled"], devices=["cpu", "cuda", "cpu"])
    program = """
from support.small_classifier import assert_classifies, images
batches = [images(1 + 5 * seed, seed) for seed in range(12)]
for result, batch in zip(model.map(batches), batches, strict=True):
    assert_classifies(result, batch)
assert_classifies(model(batches[3]), batches[3])
with pytest.raises(precast.InputError, match="image is not on the CPU, where a model with stages"):
    model(lane.upload(batches[0]))
assert threading.active_count() == 1
"""
    assert [launch.kernel for launch in run(LOAD + program)[1]] == ["twice"] * 13


def test_a_fault_of_the_gpu_reaches_the_caller_of_map(run, model_pack, path):
    classifier().write(path, model_pack, cuts=["hidden", "doubled"], devices=["cpu", "cuda", "cpu"])
    program = """
import os
from support.small_classifier import images
os.environ["FAKE_CUDA_FAULT"] = "twice"
with pytest.raises(precast.DriverError):
    list(model.map([images(2)] * 9))
print(threading.active_count())
"""
    assert run(LOAD + program)[0] == ["1"]


def test_the_gpu_holds_the_weights_alone_until_the_model_goes(run, model_pack, path):
    classifier().write(path, model_pack)
    program = """
print(allocated() - model.weight_bytes)
del model
print(allocated())
"""
    words, launches = run(LOAD + program)
    assert (words, len(launches)) == (["256", "0"], 2)  # It has turned each weight.


def test_cupy_gives_the_stream_and_all_memory(machine, process, model_pack, path):
    sketch = Sketch(BATCH)
    x = sketch.input("x", "batch", 4)
    sketch.output(sketch.add("y", sketch.add("sum", x, x), x), "batch", 4)
    sketch.write(path, model_pack)
    x = fake_cupy.ndarray(X, (3, 4), dtype="float32")
    y = process.call_model(path, x, stream=77)
    result, arena = process.allocated()
    first, second = launches = machine.launches()
    assert (y, y.shape, arena.dtype) == (result, (3, 4), "uint8")
    assert {launch.stream for launch in launches} == {77}
    assert {X, arena.address} <= set(first.arguments)
    assert {X, arena.address, y.address} <= set(second.arguments)

    for awkward in (replace(x, address=X + 4), replace(x, strides=(1, 3))):
        process.call_model(path, awkward)
        assert process.allocated()[0].address in machine.launches()[0].arguments  # a copy
    with pytest.raises(ValueError, match="x is not on cuda:0, as the model is"):
        process.call_model(path, replace(x, device=fake_cupy.Device(1)))


def test_a_gpu_without_kernels_is_named_when_loading(machine, model_pack, path):
    doubling(times=1).write(path, model_pack)
    program = "import precast; precast.load_model('model.precast')"
    assert machine.run(machine.python, "-c", program, gpus=[AMPERE]).returncode == 0
    message = machine.run(machine.python, "-c", program, gpus=[BLACKWELL]).stderr
    assert (
        "no kernels for cuda:0 (Fake Blackwell, sm_100), only for sm_80, sm_90a: compile" in message
    )


@pytest.mark.parametrize(
    ("template_cost", "largest_bias", "is_laid_out"),
    [("1", 3.0, True), ("16 m /", 3.0, True), ("m", 3.0, False), ("1", np.inf, False)],
)
def test_a_weight_is_laid_out_once_if_a_template_wins_at_the_usual_size(
    machine, process, wide_packs, path, template_cost, largest_bias, is_laid_out
):
    source = wide_packs["sm_90a"]
    families = process.description(source)["families"]
    (schedules,) = (f["schedules"] for f in families if f["format"] == "dense_channel_bfloat16")
    tiled = template("tiled", next(iter(schedules)), cost=template_cost)
    plain = variant("plain", cost="4")._replace(steps=())
    pack = with_operators(source.read_bytes(), routine(LINEAR, tiled, plain))

    sketch, size = Sketch(BATCH), 256
    sketch.buffer("weight", size, size, dtype="bfloat16", start=0)
    sketch.content = bytes(2 * size * size)
    sketch.constant("bias", np.resize(np.float32([1 + 2**-8, 1 + 3 * 2**-8, largest_bias]), size))
    sketch.input("x", "batch", size, dtype="bfloat16")
    for x, y in (("x", "hidden"), ("hidden", "y")):
        views = {"x": x, "weight": "weight", "bias": "bias"}
        views["y"] = sketch.buffer(y, "batch", size, dtype="bfloat16")
        sizes = {"m": "batch", "n": str(size), "k": str(size)}
        sketch.calls.append(Call((y,), "linear", {}, sizes, {k: View(v) for k, v in views.items()}))
    sketch.output("y", "batch", size)
    sketch.write(path, pack, targets=["cuda"])

    for batch in (8, 1):
        process.call_model(path, fake_cupy.ndarray(X, (batch, size)))
    launches = machine.launches()
    if not is_laid_out:
        assert launches == []
        return
    *preparing, first, second, third, fourth = launches
    (reader,) = (item for item in preparing if "codes" in map(str, item.facts.names()))
    (prepared,), (bias,) = reader.values("weight"), first.values("bias")
    found = [item.values("M", "weight", "bias") for item in (first, second, third, fourth)]
    assert found == [(m, prepared, bias) for m in (8, 8, 1, 1)]
    assert list(process.read(bias, 3, "uint16")) == [0x3F80, 0x3F82, 0x4040]  # ties go to even
    assert process.model_weight_bytes(path) < 1.1 * 2 * size * size
