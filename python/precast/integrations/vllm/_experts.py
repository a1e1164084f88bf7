"""One rank's part of a layer of experts: from a checkpoint's tensors to its sum. Needs no vLLM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from precast._operators.moe.cpu import CpuExperts, cpu_moe, experts_for_cpu
from precast._operators.moe.gpu import gpu_moe
from precast._operators.moe.layer import Layer, Settings, read_layer
from precast._operators.moe.site import STORED, Site
from precast._spec.errors import InputError, blaming_layer
from precast._weights import QuantizedWeight
from precast.integrations.vllm._expert_sources import Matrix
from precast.integrations.vllm._index import Index
from precast.integrations.vllm._linear import Cut
from precast.integrations.vllm._projection import ArrivingProjection
from precast.integrations.vllm._rounding import Rounding
from precast.torch._device_experts import Run, lay_out_runs

_MOST_NAMED = 3  # of the tensors that are missing


class RankExperts:
    """It takes whole matrices and cuts what they stand for, so a cut may fall inside a group.

    `projections` has the gate, if there is one, up and down, each for this rank's experts.
    `inner` is this rank's run of their inner values. The ranks' results are summed, so only the
    rank whose run comes first adds the down projection's bias.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        index: Index | Rounding,
        projections: Sequence[Sequence[Matrix]],
        inner: Cut,
        *,
        device: torch.device,
        has_biases: bool = False,
    ) -> None:
        self._name, self._settings, self._index = name, settings, index
        self._projections, self._inner = projections, inner
        self._device, self._has_biases = device, has_biases
        self._arriving: list[ArrivingProjection] = []
        self._site: Site | None = None  # on a GPU
        self._on_cpu: CpuExperts | Layer | None = None
        self._stored: list[torch.Tensor | None] = []  # each of `STORED`
        self.tensors: dict[str, torch.nn.Parameter] = {}  # those that the layer has

    def load(self, projection: int, expert: int, name: str, tensor: torch.Tensor) -> None:
        """Takes a tensor, such as "qweight" or "bias", of one of this rank's experts.

        The last one prepares the layer, so only layers that are still arriving take more memory.
        Loading them all again overwrites the layer in place.
        """
        self._arriving = self._arriving or self._empty_projections()
        self._arriving[projection].load(expert, name, tensor)
        if self._arriving[projection].is_whole and all(item.is_whole for item in self._arriving):
            arrived, self._arriving = self._arriving, []
            with blaming_layer(self._name):
                self._prepare(arrived)

    def check_loaded(self) -> None:
        if (self._site or self._on_cpu) and not self._arriving:
            return
        missing = list(dict.fromkeys(name for item in self._arriving for name in item.missing()))
        names = ", ".join(missing[:_MOST_NAMED]) or self._name
        if len(missing) > _MOST_NAMED:
            names += f" and {len(missing) - _MOST_NAMED} more"
        raise InputError(
            f"not all of {names} was loaded: Precast needs the checkpoint's own tensors, so use a "
            "load_format that reads them"
        )

    def apply(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, expert_map: Any = None
    ) -> Any:
        if self._site is not None:
            return gpu_moe(x, self._site, self._stored, ids, weights, None, expert_map)
        assert self._on_cpu is not None, "`check_loaded` comes first"
        return cpu_moe(x, self._on_cpu, ids, weights, None, expert_map)

    def _empty_projections(self) -> list[ArrivingProjection]:
        hidden = Cut(self._settings.hidden, 0, self._settings.hidden)
        cuts = [(self._inner, hidden)] * (len(self._projections) - 1) + [(hidden, self._inner)]
        return [
            ArrivingProjection(self._index, matrices, *cut, self._has_biases, self._device)
            for matrices, cut in zip(self._projections, cuts, strict=True)
        ]

    def _prepare(self, arrived: Sequence[ArrivingProjection]) -> None:
        runs = [projection.runs for projection in arrived]
        if self._device.type != "cuda":
            layer = self._with_biases(self._layer_of(_on_host(runs)), arrived)
            self._on_cpu = experts_for_cpu(layer)
            return
        layer = self._with_biases(self._layer_of(_samples(runs)), arrived)
        with torch.cuda.device(self._device):
            site = self._adopt(Site(layer, self._device.index))
            for name, bias in layer.biases().items():
                self.tensors[name].data.copy_(torch.from_numpy(bias))
            lay_out_runs(site, "gate_up", runs[:-1], self.tensors["gate_up"].data)
            lay_out_runs(site, "down", runs[-1:], self.tensors["down"].data)
            torch.cuda.current_stream().synchronize()

    def _layer_of(self, experts: Sequence[Sequence[QuantizedWeight]]) -> Layer:
        """From each expert's projections. They may be only samples of the layer's experts."""
        settings = self._settings
        layer = read_layer(
            [tuple(matrices[:2]) if settings.is_gated else matrices[0] for matrices in experts],
            [matrices[-1] for matrices in experts],
            settings.activation,
            activation_group_size=settings.activation_group_size,
        )
        return replace(layer, settings=settings)

    def _with_biases(self, layer: Layer, arrived: Sequence[ArrivingProjection]) -> Layer:
        if not self._has_biases:
            return layer
        *first, second = (projection.bias.numpy() for projection in arrived)
        return replace(
            layer,
            gate_up_bias=np.stack(first, axis=1).reshape(-1, self._inner.size),
            down_bias=second if self._inner.start == 0 else None,
        )

    def _adopt(self, site: Site) -> Site:
        """The first site gets its memory. A later one must fit it, as captured graphs do."""
        if (old := self._site) is None:
            for name, (dtype, shape) in site.layouts.items():
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
                self.tensors[name] = torch.nn.Parameter(tensor, requires_grad=False)
            self._stored = [self.tensors.get(name) for name in STORED]
        elif (site.offer, site.sizes, site.layouts) != (old.offer, old.sizes, old.layouts):
            raise InputError(
                "the new experts cannot take the old ones' memory, since their types or column "
                "orders need other kernels: start the engine again"
            )
        self._site = site
        return site


def _samples(projections: Sequence[Sequence[Run]]) -> list[list[QuantizedWeight]]:
    """Experts that show each combination of runs. They have no codes."""
    firsts = [[QuantizedWeight._of(run.weight.first_terms()) for run in p] for p in projections]
    homes = [{e: at for at, run in enumerate(runs) for e in run.experts} for runs in projections]
    combinations = dict.fromkeys(tuple(home[e] for home in homes) for e in sorted(homes[0]))
    return [
        [samples[at] for samples, at in zip(firsts, combination, strict=True)]
        for combination in combinations
    ]


def _on_host(projections: Sequence[Sequence[Run]]) -> list[list[QuantizedWeight]]:
    experts: dict[int, list[QuantizedWeight]] = {}
    for run in (run for runs in projections for run in runs):
        stack = QuantizedWeight._of(run.weight.on_host())
        for slot, expert in enumerate(run.experts):
            experts.setdefault(expert, []).append(stack[slot])
    return [experts[expert] for expert in sorted(experts)]
