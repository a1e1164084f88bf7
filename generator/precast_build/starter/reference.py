"""The right results. The tuner and `precast check` compare the kernel with them."""

import numpy as np


def add_rms_norm(x: np.ndarray, residual: np.ndarray, weight: np.ndarray, eps: float) -> dict:
    total = x + residual
    mean_square = np.mean(total * total, axis=-1, keepdims=True)
    return {"residual": total, "y": total / np.sqrt(mean_square + eps) * weight}
