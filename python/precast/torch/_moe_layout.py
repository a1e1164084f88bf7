"""What the bytes of a prepared layer of experts mean, as the string that goes beside them."""

from __future__ import annotations

import functools
import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._operators.moe.function import Function
from precast._operators.moe.layer import Settings
from precast._packs.pack import WeightKind
from precast._spec.errors import InputError
from precast.torch._cpu_layout import Stacks
from precast.torch._layout import Form, Layout


@dataclass(frozen=True)
class GpuLayout:
    """The tensor holds the operator's stored operands, one after another."""

    settings: Settings
    operands: Form
    writer: Layout  # that of a down projection, which names the pack and the architecture
    format: str
    sizes: dict[str, int]  # the operator's
    input_dtypes: list[str]

    @property
    def nbytes(self) -> int:
        return self.operands.nbytes


@dataclass(frozen=True)
class HostLayout:
    """The tensor holds the matrices, and then any biases.

    The matrices are `stacks`, or if no processor has kernels for them, each expert's portable ones.
    """

    settings: Settings
    biases: Form
    forms: list[Form]  # each only once, since most matrices are alike
    choices: list[int]  # each matrix's place among the forms
    stacks: Stacks | None  # one for each of an expert's matrices

    @property
    def nbytes(self) -> int:
        if self.stacks is not None:
            return self.stacks.nbytes + self.biases.nbytes
        sizes = [form.nbytes for form in self.forms]
        return sum(sizes[choice] for choice in self.choices) + self.biases.nbytes

    def biases_in(self, memory: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        return self.biases.views(memory[len(memory) - self.biases.nbytes :])


def layout_text(layout: GpuLayout | HostLayout) -> str:
    return json.dumps(asdict(layout), separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def parse_experts_layout(text: str) -> GpuLayout | HostLayout:
    try:
        fields: dict[str, Any] = json.loads(text)
        settings = fields["settings"]
        fields["settings"] = Settings(**settings | {"function": Function(**settings["function"])})
        if "writer" in fields:
            kind, kernels = WeightKind(**fields["writer"]["kind"]), fields["writer"]["kernels"]
            fields["writer"] = Layout(kind, kernels)
            fields["operands"] = Form.parse(fields["operands"])
            return GpuLayout(**fields)
        fields["biases"] = Form.parse(fields["biases"])
        fields["forms"] = [Form.parse(form) for form in fields["forms"]]
        fields["stacks"] = fields["stacks"] and Stacks.parse(fields["stacks"])
        return HostLayout(**fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the layout {text!r:.200} is not one of this release's: "
            "pass the string that precast.torch.prepare_experts returned"
        ) from error
