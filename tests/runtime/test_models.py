"""Model files on the CPU: results, sizes, memory, threads and stages."""

import dataclasses
import gc
import pickle
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import precast
from precast import InputError, ModelArray, UnsupportedError
from precast._models.host import HostRunner
from precast_build.spec.model_graph import TUPLE, Dimension, View
from support import resident_bytes
from support.model_graphs import BATCH, Sketch, classifier, counting, doubling
from support.small_classifier import STORED, WEIGHTS, assert_classifies, images

TWO_STAGES = {"cuts": ["doubled"], "devices": ["cpu", "cpu"]}


@pytest.fixture
def load(model_pack, tmp_path):
    def load(sketch, **options):
        sketch.write(tmp_path / "model.precast", model_pack, **options)
        return precast.load_model(tmp_path / "model.precast", "cpu")

    return load


@pytest.fixture
def model(load):
    return load(classifier())


def stage_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("precast-stage")]


def test_every_size_in_the_bounds_gets_right_results(model):
    for batch in [*range(1, 201), 1]:  # which are more than the model remembers
        assert_classifies(model(image := images(batch, seed=batch)), image)


def test_it_describes_itself(model):
    assert model.inputs == (ModelArray("image", "float32", ("batch", 3, 2, 4)),)
    assert [array.shape for array in model.outputs] == [("batch", 6), ("batch", 16)]
    assert (model.dimensions, model.device) == ({"batch": (1, 200)}, "cpu")
    assert "(image: float32[batch, 3, 2, 4]) -> (logits: float32[batch, 6], " in repr(model)


def test_the_stored_file_of_version_1_opens(model_pack):
    assert_classifies(precast.load_model(STORED, "cpu")(image := images(3)), image)


def test_a_process_needs_neither_torch_nor_the_builder(model_pack):
    program = (
        "import sys, numpy, precast;"
        "precast.load_model(sys.argv[1], 'cpu')(numpy.ones((1, 3, 2, 4), 'float32'));"
        "print({'torch', 'tvm', 'precast_build'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, STORED], text=True) == "set()\n"


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=0)[::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: x.astype(">f4"),
    ],
)
def test_an_input_may_lie_in_any_way(model, arrange):
    assert_classifies(model(image=arrange(images(5))), images(5))


def test_a_result_outlives_later_calls(model):
    first = model(images(4))
    model(images(4, seed=1))
    assert_classifies(first, images(4))


def test_torch_tensors_give_torch_tensors(model):
    torch = pytest.importorskip("torch")
    result = model(torch.from_numpy(images(3)).requires_grad_().permute(0, 1, 2, 3))
    assert all(isinstance(value, torch.Tensor) for value in result.values())
    assert_classifies(result, images(3))


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([images(201)], {}, r"image has shape .201, 3, 2, 4., but its axis 0 .batch. .* 1 to 200"),
        ([images(0)], {}, "exported for 1 to 200"),
        ([images(2)[:, :2]], {}, r"axis 1 was exported with a fixed size: .* .2, 3, 2, 4."),
        ([images(2)[0]], {}, r"image has 3 axes: pass an array with 4, of shape \[batch, 3, 2, 4"),
        ([images(2).astype(float)], {}, "image is float64, but the model has float32 there"),
        ([images(2).astype(np.longdouble)], {}, "but the model has float32 there"),
        (["cat.jpg"], {}, "image .* is not an array of real numbers"),
        ([], {}, "image is missing: pass image"),
        ([images(1)] * 2, {}, "got 2 inputs: pass image"),
        ([], {"pixels": images(1)}, "has no input pixels: pass image"),
        ([images(1)], {"image": images(1)}, "image is given twice"),
    ],
)
def test_a_wrong_input_is_refused(model, arguments, keywords, message):
    with pytest.raises(InputError, match=message):
        model(*arguments, **keywords)


def test_inputs_share_their_dimensions(load):
    sketch = Sketch(BATCH, Dimension("length", 2, None, 4))
    shape = ("batch", "length 2 * 1 +")
    sketch.output(sketch.add("sum", sketch.input("a", *shape), sketch.input("b", *shape)), *shape)
    sketch.returns = TUPLE
    model = load(sketch)
    (result,) = model(counting(3, 9001), b=counting(3, 9001))
    np.testing.assert_array_equal(result, 2 * counting(3, 9001))
    with pytest.raises(InputError, match=r"b has shape .* axis 0 follows axis 0 of a: .* .3, 7."):
        model(counting(3, 7), counting(2, 7))
    with pytest.raises(InputError, match=r"axis 1 .length. was exported for 5 to .* in steps of 2"):
        model(counting(3, 8), counting(3, 8))


def test_sizes_beyond_any_memory_are_refused_at_once(load):
    sketch = Sketch(Dimension("rows", 1, None, 2), Dimension("columns", 1, None, 2))
    sketch.output(sketch.twice("y", sketch.input("x", "rows", "columns")), "rows", "columns")
    with pytest.raises(InputError, match="pass smaller inputs"):
        load(sketch)(np.broadcast_to(np.float32(1), (2**30, 2**30)))


def test_calls_may_write_parts_of_one_buffer(load):
    sketch = Sketch(BATCH)
    x, both = sketch.input("x", "batch", 4), sketch.buffer("both", "batch", 8)
    fixed, half = sketch.constant("fixed", counting(4)), {"n": "batch 4 *"}
    sketch.call("added", half, x=x, other=x, y=View(both, "batch 4 *"))
    sketch.call("added", half, x=x, other=sketch.twice("doubled", x), y=both)
    sketch.call("added", {"n": 4}, x=fixed, other=fixed, y=both)  # which must not run only once
    sketch.output(sketch.twice("result", both), 2, "batch", 4)
    right = np.stack([6 * counting(5, 4), 4 * counting(5, 4)])
    right[0, 0] = 4 * counting(4)
    np.testing.assert_array_equal(load(sketch)(counting(5, 4)), right)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_give_numpys_results_whatever_their_stages(load, seed):
    """Some values are large at one size and small at another, and some are constants."""
    generator = random.Random(seed)
    sketch = Sketch(BATCH, Dimension("length", 1, 200, 100))
    inputs = {"rows": counting(150) % 3, "columns": counting(7) % 5}
    sketch.input("rows", "batch"), sketch.input("columns", "length")
    values = inputs | {sketch.constant("fixed", counting(9)): counting(9)}
    for name in (f"node{number}" for number in range(18)):
        one = generator.choice(list(values))
        other = generator.choice([key for key in values if values[key].size == values[one].size])
        values[sketch.add(name, one, other)] = values[one] + values[other]
    results = [sketch.add(f"last_{key}", key, key) for key in (*generator.sample(list(values), 5),)]
    for name in results:
        sketch.output(name, sketch.buffers[name].count)
    sketch.returns = TUPLE
    varying = [key for key in values if key.startswith("node") and values[key].size != 9]
    for stages in ({}, {"cuts": varying[2:7:4], "devices": ["cpu"] * 3}):
        model = load(sketch, **stages)
        for outputs in (model(**inputs), *model.map([inputs])):
            for name, output in zip(results, outputs, strict=True):
                np.testing.assert_array_equal(output, 2 * values[name.removeprefix("last_")])


def test_the_arena_follows_the_sizes_and_is_reused(load):
    for batch in (1, 200):  # Only two values are alive at a time, and a kernel has scratch for one.
        size = load(doubling(times=9, width=1024)).arena_bytes(counting(batch, 1024))
        assert size == 3 * batch * 4096 + 256


def test_only_what_the_calls_read_is_kept(model, load):
    padded = [-(-array.nbytes // 256) * 256 for layer in WEIGHTS.values() for array in layer]
    assert model.weight_bytes == sum(padded)  # Each weight is there turned, and not as stored.
    sketch = Sketch()
    value = sketch.input("x", 1024)
    for name in "abc":
        value = sketch.add(f"sum_{name}", value, sketch.constant(name, counting(1024)))
    sketch.output(value, 1024)
    assert load(sketch).weight_bytes == 4096


def test_a_model_frees_its_memory_with_its_last_reference(model_pack, tmp_path):
    sketch, count = Sketch(), 10_000_000
    sketch.add("y", sketch.input("x", count), sketch.constant("large", counting(count)))
    sketch.output("y", count)
    sketch.write(tmp_path / "model.precast", model_pack)
    gc.disable()
    try:
        before = resident_bytes()
        model = precast.load_model(tmp_path / "model.precast", "cpu")
        assert 0.95 < (resident_bytes() - before) / (4 * count) < 1.1
        del model
        assert resident_bytes() - before < 0.1 * 4 * count
    finally:
        gc.enable()


def test_threads_share_a_model(model):
    def classify(seed):
        assert_classifies(model(image := images(1 + seed % 150, seed)), image)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(classify, range(400)))


def test_a_model_says_how_to_send_it_elsewhere(model):
    with pytest.raises(TypeError, match="pass its file's path"):
        pickle.dumps(model)


@pytest.mark.parametrize(
    ("options", "device", "message"),
    [
        ({"targets": ["cuda"]}, "cpu", "needs a GPU: .* compile it with --architecture cpu"),
        ({"targets": ["cpu"]}, "cuda:0", "was compiled only for the CPU"),
        (TWO_STAGES | {"devices": ["cpu", "cuda"]}, "cpu", "needs a GPU: .* without --split"),
    ],
)
def test_a_device_that_it_was_not_compiled_for_is_refused(
    model_pack, tmp_path, options, device, message
):
    classifier().write(tmp_path / "model.precast", model_pack, **options)
    with pytest.raises(UnsupportedError, match=f"model.precast {message}"):
        precast.load_model(tmp_path / "model.precast", device)


def test_an_operators_refusal_names_the_node(load):
    sketch = doubling(times=2)
    x = View("step0")
    sketch.calls[2] = dataclasses.replace(sketch.calls[2], operands={"x": x, "other": x, "y": x})
    sketch.twice("step1", "step0")
    with pytest.raises(InputError, match=r"model.precast, node step1: y overlaps x"):
        load(sketch)(counting(1, 4))


@pytest.mark.parametrize("stages", [{}, TWO_STAGES])
def test_map_gives_results_in_order(load, stages):
    batches = [images(1 + seed * 7 % 40, seed) for seed in range(30)]
    forms = [lambda x: x, lambda x: (x,), lambda x: {"image": x}]
    given = (forms[number % 3](batch) for number, batch in enumerate(batches))
    model = load(classifier(), **stages)
    for result, batch in zip(list(model.map(given)), batches, strict=True):
        assert_classifies(result, batch)
    assert (list(model.map([])), stage_threads()) == ([], [])


def test_map_reads_only_a_little_ahead_and_lets_the_loader_reuse_its_array(load):
    taken, reused = [], images(2)

    def loader():
        for seed in range(10**9):
            taken.append(seed)
            reused[...] = images(2, seed)
            yield reused

    results = load(classifier(), **TWO_STAGES).map(loader())
    for seed in range(10):
        assert_classifies(next(results), images(2, seed))
        assert len(taken) == seed + 3
    assert len(stage_threads()) == 2
    reference = weakref.ref(results)
    del results
    assert (reference(), stage_threads()) == (None, [])


def test_stages_work_at_the_same_time(load, monkeypatch):
    run, meeting, counts = HostRunner.run, threading.Barrier(2, timeout=60), [0, 0]

    def meet(self, stage, batch):
        counts[stage] += 1
        if (stage, counts[stage]) in ((0, 2), (1, 1)):
            meeting.wait()
        run(self, stage, batch)

    monkeypatch.setattr(HostRunner, "run", meet)
    assert len(list(load(classifier(), **TWO_STAGES).map([images(1)] * 3))) == 3


@pytest.mark.parametrize("failing", [0, 1, "input", "loader"])
def test_an_error_comes_after_the_results_before_it(load, monkeypatch, failing):
    run = HostRunner.run

    def fail(self, stage, batch):
        if stage == failing and len(batch.arrays[0]) == 4:
            raise InputError("the stage failed")
        run(self, stage, batch)

    def loader():
        yield from map(images, (1, 2, 3))
        if failing == "loader":
            raise InputError("the loader failed")
        yield images(999 if failing == "input" else 4)
        yield from map(images, (5, 6, 7))

    monkeypatch.setattr(HostRunner, "run", fail)
    model = load(classifier(), **TWO_STAGES)
    results = model.map(loader())
    for batch in (1, 2, 3):
        assert_classifies(next(results), images(batch))
    with pytest.raises(InputError, match=r"failed|exported for 1 to 200"):
        next(results)
    assert (stage_threads(), list(results)) == ([], [])
    assert_classifies(next(model.map([images(2)])), images(2))
