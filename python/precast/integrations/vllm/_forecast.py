"""Whether a layer of experts will have kernels, while vLLM can still take it instead."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from precast import _driver
from precast._operators.matmul.activations import check_pair
from precast._operators.moe.layer import Settings
from precast._operators.moe.site import best_offer
from precast._operators.moe.stacks import Traits
from precast._spec.errors import UnsupportedError
from precast._spec.experts import MOST_EXPERTS
from precast._spec.weight_types import INTEGER_BITS
from precast._weights.formats import packed_bytes, weight_type
from precast._weights.parts import Parts
from precast.integrations._fallback import declared_or_wide, why_slow
from precast.integrations.vllm._expert_sources import Matrix
from precast.integrations.vllm._index import Form, Index
from precast.integrations.vllm._rounding import Rounding
from precast.torch._blank import blank_weight


def runnable_settings(
    wide: Settings,
    index: Index | Rounding,
    projections: Sequence[Sequence[Matrix]],
    is_cut: bool,
    device: torch.device,
    warn: Callable[[str], None],
) -> Settings:
    """`wide` with the activations that the checkpoint declares, if there are kernels for those.

    It raises if there are none at all. Every rank gets the same answer, wherever its cut falls.
    """
    if wide.experts > MOST_EXPERTS:
        raise UnsupportedError(f"one GPU would hold more than {MOST_EXPERTS} of a layer's experts")
    *first, second = ({matrix.form for matrix in matrices} for matrices in projections)
    samples = [_sample(index, form, 0) for form in second]
    samples += [_sample(index, form, wide.inner if is_cut else 0) for form in set().union(*first)]

    def checked(settings: Settings) -> Settings:
        for sample in samples:
            check_pair(sample, settings.activation, settings.activation_group_size)
        if device.type == "cuda":
            best_offer(settings, set(map(Traits.of, samples)), _driver.device(device.index))
        return settings

    declared = {form.inputs if form else None for form in second.union(*first)}
    kinds = {(inputs.dtype, inputs.group_size) if inputs else None for inputs in declared}
    if len(kinds) > 1:
        raise UnsupportedError("a layer's experts declare different activations")
    if (kind := kinds.pop()) is None:
        return checked(wide)
    activation, group_size = kind
    return declared_or_wide(
        lambda: checked(replace(wide, activation=activation, activation_group_size=group_size)),
        lambda: checked(wide),
        lambda error: warn(
            f"Precast keeps the experts' activations in {wide.activation}, not the checkpoint's "
            f"{activation}, since {error}"
        ),
        slowness=why_slow(activation, device),
    )


def _sample(index: Index | Rounding, form: Form | None, cut_every: int) -> Parts:
    """Two blocks of zeros in a matrix's type. Cuts between its rows shorten the blocks."""
    if form is None:
        assert isinstance(index, Rounding)
        return blank_weight(2, 1, index.dtype, index.group_size)._parts
    weights = form.weights
    dtype = weights.kind
    if dtype == "int":
        bits = weights.bits if weights.bits in INTEGER_BITS else 8
        dtype = f"int{bits}" if weights.is_symmetric else f"uint{bits}"
    elif any(stored == "F8_E5M2" for _, stored, _ in form.tensors):
        dtype = "fp8_e5m2"
    code_type, height = weight_type(dtype), math.gcd(weights.block_rows or 1, cut_every)
    packed = np.zeros((2 * height, packed_bytes(1, code_type.bits)), np.uint8)
    scales = np.zeros((2, 1), code_type.scale_type or np.float32)
    return Parts(packed, scales, None, dtype, 1, weights.group_size, block_rows=height)
