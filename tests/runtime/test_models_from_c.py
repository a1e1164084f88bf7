"""Model files through the C ABI, and examples/model."""

import subprocess

import numpy as np
import pytest

from support import ROOT, c_example
from support.c_programs import compiled
from support.model_graphs import doubling
from support.small_classifier import STORED, expected

CPU = -2
MISTAKES = [
    "step2 overlaps x",
    "step2 has shape [3, 4], but its axis 0 follows axis 0 of x",
    "step2 is not contiguous",
    "step2 is null or unaligned",
    "step2 is null or unaligned",
    "step2 is float16, but the model has float32 there",
    "step2 has 2 axes",
    "step2 overlaps the workspace",
    "the workspace has",
    "the model was given 0 inputs: pass 1 (x)",
    "the model was given 2 outputs: pass 1 (step2)",
    "there is no output 1",
    "model is null",
]


@pytest.fixture(scope="module")
def program(package, tmp_path_factory):
    return compiled("c_model.c", package, tmp_path_factory)


@pytest.fixture(scope="module")
def classify(clean_python, tmp_path_factory, model_pack):
    folder, source = tmp_path_factory.mktemp("classify"), ROOT / "examples" / "model"
    return c_example.build(clean_python, "unused", folder, source, "classify")


@pytest.mark.parametrize(("device", "with_stream"), [(CPU, "1 a model on the CPU takes"), (0, "0")])
def test_it_describes_runs_and_refuses(machine, program, model_pack, tmp_path, device, with_stream):
    doubling(times=3).write(tmp_path / "model.precast", model_pack)
    result = machine.run(program, "model.precast", device)
    assert (result.returncode, result.stderr) == (0, "")
    description, value, *reports = result.stdout.splitlines()
    assert (description, value) == ("x 3 [-1 4] [batch 4] batch 1..200 step2", "12")
    for report, start in zip(reports, [*(f"1 {m}" for m in MISTAKES), with_stream], strict=True):
        assert report.startswith(start)
    assert len(machine.launches()) == (0 if device == CPU else 6)  # No mistake launches anything.


def test_a_model_with_stages_is_left_to_python(machine, program, model_pack, tmp_path):
    stages = {"cuts": ["step0"], "devices": ["cpu", "cuda"]}
    doubling(times=3).write(tmp_path / "model.precast", model_pack, **stages)
    assert "has stages, which only Python runs" in machine.run(program, "model.precast", 0).stdout


def test_the_example_classifies_an_image_with_no_python(machine, classify, tmp_path):
    """The middle seven eighths of this image are 2 x 4 squares of 28 x 28 pixels."""
    pixels = np.random.default_rng(0).integers(100, 140, (64, 128, 3), dtype=np.uint8)
    (tmp_path / "image.ppm").write_bytes(b"P6\n# by GIMP\n128 64\n255\n" + pixels.tobytes())
    (tmp_path / "labels.txt").write_bytes(b"".join(b"kind %d\r\n" % n for n in range(6)))
    result = machine.run(classify, STORED, "image.ppm", "labels.txt")
    assert (result.returncode, result.stderr, machine.calls()) == (0, "", [])

    squares = pixels[4:60, 8:120].reshape(2, 28, 4, 28, 3).mean(axis=(1, 3)) / 255
    image = (squares - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    (logits,) = expected(image.transpose(2, 0, 1)[None])["logits"]
    chances = np.exp(logits - logits.max()) / np.exp(logits - logits.max()).sum()
    rows = [line.split(" ", 2) for line in result.stdout.splitlines()]
    assert [row[1:] for row in rows] == [[str(n), f"kind {n}"] for n in np.argsort(-logits)[:5]]
    assert [float(row[0]) for row in rows] == pytest.approx(np.sort(chances)[:0:-1], abs=2e-4)
    loaded = subprocess.check_output(["ldd", classify], text=True).splitlines()
    assert [line for line in loaded if "python" in line.split()[0]] == []


@pytest.mark.parametrize(
    "content", [b"", b"\xff\xd8\xff", b"P6 4 4 255 short", b"P6 1 1 65535 123456"]
)
def test_the_example_refuses_other_images(machine, classify, tmp_path, content):
    (tmp_path / "image").write_bytes(content)
    result = machine.run(classify, STORED, "image")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("image: it is no whole binary PPM")
