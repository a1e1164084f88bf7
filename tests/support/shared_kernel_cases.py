"""Models for the kernels that the backend shares with model files. Each returns a tuple."""

import torch
from torch import nn
from torch.nn import functional as F

from support.compiling import compile_anew, conv_norm, error


class Groups(nn.Module):
    """With each part that an epilogue can have."""

    operators = frozenset({"conv2d batch_norm clamp", "conv2d add silu", "conv2d mul", "conv2d"})

    def __init__(self):
        super().__init__()
        self.first = conv_norm(16, 16, stride=2, padding=1, groups=16, bias=False)
        self.second = nn.Conv2d(16, 16, (5, 3), padding="same", groups=4)
        self.third = nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16)
        self.doubling = nn.Conv2d(16, 32, 2, groups=16)

    def inputs(self, batch):
        return (torch.randn(batch, 16, 11, 9) * 8,)

    def forward(self, x):
        h = F.relu6(self.first(x))
        return self.third(F.silu(self.second(h) + h)) * h, self.doubling(h)


class Pools(nn.Module):
    operators = frozenset({"max_pool1d", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"})

    def inputs(self, batch):
        planes = torch.randn(batch, 8, 7, 9)
        return planes, torch.randn(batch, 7, 9, 8).permute(0, 3, 1, 2)

    def forward(self, planes, pixels):
        return (
            F.max_pool2d(pixels, 3, 2, 1),
            F.max_pool1d(planes[0], 2, dilation=2, ceil_mode=True),
            F.avg_pool2d(planes, (3, 2), 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(pixels, (3, 4)),
            F.adaptive_avg_pool2d(planes, 1),
            F.adaptive_avg_pool2d(pixels, 1),
        )


class Moves(nn.Module):
    operators = frozenset({"embedding", "contiguous", "reshape", "clone"})

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 24), nn.Embedding(7, 24)

    def inputs(self, batch):
        return torch.randint(50, (batch, 7)), torch.randn(batch, 5, 3, 16)

    def forward(self, ids, x):
        return (
            self.words(ids),
            self.places(ids.T % 7),
            x.transpose(1, 2).contiguous(),
            x[..., :6].clone(),
            x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(len(x), 5, 6, 16),
            x.contiguous(memory_format=torch.channels_last),
        )


class Heads(nn.Module):
    operators = frozenset({"scaled_dot_product_attention"})

    def inputs(self, batch):
        mask = torch.rand(batch, 1, 1, 70) > 0.3
        return torch.randn(batch, 70, 3, 4, 24), mask, torch.randn(4, 70, 70)

    def forward(self, x, mask, bias):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        attend = F.scaled_dot_product_attention
        return (
            attend(q, k, v, mask),
            attend(q[:, :, :1], k.mT.contiguous().mT, v, mask, scale=0.1),
            attend(q, k, v, bias),
            attend(q, k[:, :2], v[:, 2:], is_causal=True, enable_gqa=True),
        )


CASES = {"groups": Groups, "pools": Pools, "moves": Moves, "heads": Heads}


def in_type(inputs, dtype, device="cpu"):
    return [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs]


def compiled_and_right(name, batch, device="cpu", options=None):
    """In float16. No result's error is over twice eager's."""
    model, exact = CASES[name]().half().to(device), CASES[name]()
    exact.load_state_dict(model.state_dict())
    inputs = in_type(model.inputs(batch), torch.float16, device)
    compiled = compile_anew(model, options={"unchecked_ids": True, **(options or {})})
    results = compiled(*inputs), model(*inputs), exact(*in_type(inputs, torch.float32))
    for place, (found, eager, wanted) in enumerate(zip(*results, strict=True)):
        assert found.dtype == eager.dtype, place
        assert error(found.cpu(), wanted) <= 2 * error(eager.cpu(), wanted), place
    return compiled
