"""`precast.rope` on the CPU, against multiplication by complex numbers."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import precast
from support.decoder_arrays import angle_table, assert_rounded, bits, exact_norm, floats, indices

pytestmark = pytest.mark.usefixtures("cpu_reference")

TABLE_ERROR = 2.0**-21  # from its float32, for values up to 4


def exact(x, positions, width, interleaved=False):
    y = x.astype(np.float64)
    pairs = np.arange(width).reshape(-1, 2).T if interleaved else np.arange(width).reshape(2, -1)
    angles = positions[:, None, None] / 1e4 ** (2 * np.arange(width // 2) / width)
    turned = (y[..., pairs[0]] + 1j * y[..., pairs[1]]) * np.exp(1j * angles)
    y[..., pairs[0]], y[..., pairs[1]] = turned.real, turned.imag
    return y


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [16, 8, 4])
def test_views_of_a_fused_projection_turn_in_place(dtype, interleaved, width):
    fused, positions = floats(5, 6, 16, dtype=dtype), indices(0, 7, 3, 3, 49)
    original = fused.copy()
    rotary = precast.Rotary(angle_table(50, width), interleaved=interleaved)
    precast.rope(fused[:, :4], fused[:, 4:5], positions, rotary)
    assert_rounded(fused[:, :5], exact(original[:, :5], positions, width, interleaved), TABLE_ERROR)
    assert bits(fused[:, 5]) == bits(original[:, 5])


def test_position_131071():
    (q, k), positions = floats(2, 1, 2, 16, dtype=np.float16), np.array([131_071])
    right = exact(q, positions, 16)
    precast.rope(q, k, positions, precast.Rotary(angle_table(131_072, 16)))
    assert_rounded(q, right, TABLE_ERROR)


def test_norms_by_head_and_over_all_heads():
    q, k, positions = floats(3, 4, 8), floats(3, 2, 8), indices(1, 2, 3)
    q_norm, k_norm = floats(8), floats(16, dtype=np.float32)
    normed = exact_norm(q, q_norm, 0.1), exact_norm(k.reshape(3, 16), k_norm, 0.1).reshape(k.shape)
    rotary = precast.Rotary(angle_table(4, 8), q_norm=q_norm, k_norm=k_norm, eps=0.1)
    precast.rope(q, k, positions, rotary)
    assert_rounded(q, exact(normed[0], positions, 8), TABLE_ERROR)
    assert_rounded(k, exact(normed[1], positions, 8), TABLE_ERROR)


def test_a_position_outside_the_table_spoils_only_its_token():
    q, k = floats(2, 3, 1, 8)
    precast.rope(q, k, indices(-1, 3, 4), precast.Rotary(angle_table(4, 8)))
    assert np.isnan(q).all(axis=(1, 2)).tolist() == [True, False, True]
    assert np.isfinite(q[1]).all()


def test_only_the_slots_inside_the_cache_are_written():
    q, k, v = floats(3, 4, 2, 8)
    memory = np.zeros((3, 2, 4, 16), bfloat16).swapaxes(1, 2)
    caches = {"k_cache": memory[..., :8], "v_cache": memory[..., 8:]}
    rotary = precast.Rotary(angle_table(4, 8))
    precast.rope(q, k, indices(0, 1, 2, 3), rotary, v=v, slots=indices(6, -1, 12, 11), **caches)
    right = np.zeros_like(memory)
    right[1, 2], right[2, 3] = np.concatenate([k, v], axis=2)[[0, 3]]
    assert bits(memory) == bits(right)


@pytest.mark.parametrize(("dtype", "largest"), [(float8_e4m3fn, 448), (float8_e5m2, 57344)])
def test_an_fp8_cache_is_scaled_and_saturates(dtype, largest):
    q, k, v = floats(3, 1, 2, 8)
    v[0, 0, :2] = 1e9, -np.inf
    k_cache, v_cache = np.zeros((2, 1, 1, 2, 8), dtype)
    scales = {"k_scale": np.array([0.25, 0.5], np.float32), "v_scale": np.array(2, np.float32)}
    caches = {"k_cache": k_cache, "v_cache": v_cache, "slots": indices(0), "v": v}
    precast.rope(q, k, indices(1), precast.Rotary(angle_table(2, 8)), **caches, **scales)
    assert_rounded(k_cache[0], k.astype(float) * [[4], [2]])
    assert_rounded(v_cache[0], np.clip(v.astype(float) / 2, -largest, largest))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotary": angle_table(4, 8)}, "pass a precast.Rotary"),
        ({"rotary": precast.Rotary(angle_table(4, 8).astype(bfloat16))}, "convert it to float32"),
        ({"rotary": precast.Rotary(angle_table(4, 16))}, "at most the head size, 8"),
        ({"rotary": precast.Rotary(angle_table(4, 8), q_norm=floats(5))}, r"\[8\] or \[16\]"),
        ({"positions": np.zeros(3)}, "int32 or int64"),
        ({"v": floats(3, 2, 8)}, "v is given without k_cache"),
        ({"k_scale": np.ones(1, np.float32)}, "for an FP8 cache"),
        ({"k": np.broadcast_to(floats(8), (3, 2, 8))}, "k is read-only"),
    ],
)
def test_bad_arguments(changes, message):
    q, k = floats(2, 3, 2, 8)
    usual = {"k": k, "positions": indices(0, 1, 2), "rotary": precast.Rotary(angle_table(4, 8))}
    with pytest.raises(precast.InputError, match=message):
        precast.rope(q, **usual | changes)
    assert bits(q) == bits(floats(2, 3, 2, 8)[0])
