"""Depthwise convolutions for the backend, with each part that an epilogue can have."""

import torch
from torch import nn
from torch.nn import functional as F

from support.compiling import conv_norm

OPERATORS = ["conv2d batch_norm clamp", "conv2d add silu", "conv2d mul"]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = conv_norm(16, 16, stride=2, padding=1, groups=16, bias=False)
        self.second = nn.Conv2d(16, 16, (5, 3), padding="same", groups=16)
        self.third = nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16)

    def forward(self, x):
        h = F.relu6(self.first(x))
        return self.third(F.silu(self.second(h) + h)) * h


def images(batch):
    return torch.randn(batch, 16, 11, 9) * 8
