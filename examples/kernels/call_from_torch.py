"""Calls the three kernels of the installed wheel on a GPU, and compares them with torch."""

import torch

import precast

ROWS, WIDTH, HEADS, HEAD_SIZE, CONTEXT, VOCABULARY = 64, 4096, 32, 128, 8192, 128256


def random_halves(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def check_rms_norm() -> None:
    x, weight = random_halves(ROWS, WIDTH), random_halves(WIDTH)
    rms_norm = precast.operator("rms_norm")

    y = rms_norm(x, weight, eps=1e-5)

    right = torch.nn.functional.rms_norm(x.float(), [WIDTH], weight.float(), eps=1e-5)
    torch.testing.assert_close(y, right.half())
    print("rms_norm:", rms_norm.explain(x, weight))


def check_rotate() -> None:
    query = random_halves(ROWS, HEADS, HEAD_SIZE)
    positions = torch.randint(CONTEXT, [ROWS], dtype=torch.int32, device="cuda")
    frequencies = 10000 ** -(torch.arange(0, HEAD_SIZE, 2, device="cuda") / HEAD_SIZE)
    angles = torch.arange(CONTEXT, device="cuda")[:, None] * frequencies
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    first, second = query.float().chunk(2, dim=-1)
    rotate = precast.operator("rotate")

    rotate(query, positions, cos_sin)  # It changes `query`, and returns nothing.

    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    right = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    torch.testing.assert_close(query, right.half())
    print("rotate:", rotate.explain(query, positions, cos_sin))


def check_greedy_token() -> None:
    logits = random_halves(ROWS, 2, VOCABULARY)[:, -1]  # The kernel takes any strides.
    greedy_token = precast.operator("greedy_token")

    token, log_probability = greedy_token(logits, temperature=0.7)

    right = torch.log_softmax(logits.double() / 0.7, dim=1).max(dim=1)
    torch.testing.assert_close(token, right.indices.int())
    torch.testing.assert_close(log_probability, right.values.float(), rtol=1e-4, atol=1e-4)
    print("greedy_token:", greedy_token.explain(logits))


if __name__ == "__main__":
    torch.manual_seed(0)
    check_rms_norm()
    check_rotate()
    check_greedy_token()
