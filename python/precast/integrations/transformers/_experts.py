"""Opens the pickled models of release 0.1.0, whose experts were lists of linear layers."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from torch import nn

from precast.torch._float_experts import expert_of
from precast.torch._float_layers import HOOK_TABLES
from precast.torch._model_experts import LoopWarning, ModelExperts, matrix_of


class Experts(nn.Module):  # type: ignore[misc]
    """Those pickles name this class. Each instance turns into today's module as it is read."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        rest, ups, downs = (state["_modules"][name] for name in ("rest", "up", "down"))
        matrices = [
            expert_of(rest, [matrix_of(layer) for layer in up], matrix_of(down))
            for up, (down,) in zip(ups, downs, strict=True)
        ]
        sample = downs[0][0]
        place = sample.prepared.device, sample._dtype
        new = ModelExperts(rest, matrices, *place, asdict(sample._options), LoopWarning())
        self.__dict__ = vars(new) | {table: state[table] for table in HOOK_TABLES}
        self.__class__ = ModelExperts
