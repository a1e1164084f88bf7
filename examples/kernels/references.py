"""The right results, in NumPy. Floating-point operands arrive as float64."""

import numpy as np


def rotate(query: np.ndarray, positions: np.ndarray, cos_sin: np.ndarray) -> np.ndarray:
    cos, sin = np.split(cos_sin[positions, None, :], 2, axis=-1)
    first, second = np.split(query, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def greedy_token(
    logits: np.ndarray, temperature: float, banned: int, bias: np.ndarray | float = 0.0
) -> dict[str, np.ndarray]:
    # The kernel adds in float32, and a wider sum could break a tie the other way.
    scores = (logits + bias).astype(np.float32).astype(np.float64)
    scores[:, np.arange(scores.shape[1]) == banned] = -np.inf
    below_best = scores - scores.max(axis=1, keepdims=True)
    return {
        "token": scores.argmax(axis=1),
        "log_probability": -np.log(np.exp(below_best / temperature).sum(axis=1)),
    }
