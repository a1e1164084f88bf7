"""The weights and results of the model in tests/stored/models. All its sums are exact."""

import numpy as np

from support import ROOT

STORED = ROOT / "tests" / "stored" / "models" / "version-1.precast"
IMAGE, HIDDEN, CLASSES = (3, 2, 4), 16, 6


def _layer(n, k):
    rows, columns = np.arange(n)[:, None], np.arange(k)
    weight = (rows * rows + 3 * columns + rows * columns) % 7 - 3
    return weight.astype(np.float32), np.arange(n, dtype=np.float32) - 2


WEIGHTS = {"hidden": _layer(HIDDEN, np.prod(IMAGE)), "logits": _layer(CLASSES, HIDDEN)}


def images(batch, seed=0):
    return np.random.default_rng(seed).integers(-8, 8, (batch, *IMAGE)).astype(np.float32)


def expected(image):
    (first, first_bias), (second, second_bias) = WEIGHTS.values()
    features = 3 * (image.reshape(len(image), -1) @ first.T + first_bias)
    return {"logits": features @ second.T / 4 + second_bias, "features": features}


def assert_classifies(result, image):
    assert list(result) == ["logits", "features"]
    for name, right in expected(np.asarray(image)).items():
        np.testing.assert_array_equal(np.asarray(result[name]), right, strict=True)
