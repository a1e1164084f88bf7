"""Launches a pack's kernels that copy dense weights, with no array library."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from precast._driver import Device
from precast._packs.operators import Binding, operators_for
from precast._packs.pack import Pack
from precast._spec.copies import JOB_FIELDS, MANY, ONE, Copy, Sources

_JOB_BYTES = 8 * len(JOB_FIELDS)


class Copier:
    """Its launches wait for all earlier work on the stream, since that may write a weight."""

    def __init__(self, one: Binding, many: Binding) -> None:
        self._one, self._many = one, many

    def copy_one(self, sources: Sequence[int], copy: Copy, workspace: int, stream: int) -> None:
        self._one.run([*sources, *copy, workspace, copy.blocks], 0, 0, stream)

    def copy_many(self, table: int, jobs: int, blocks: int, workspace: int, stream: int) -> None:
        """`table` is the address on the GPU of what `job_table` returned."""
        self._many.run([table, table + jobs * _JOB_BYTES, workspace, blocks], 0, 0, stream)


def job_table(addresses: Sequence[int], copies: Sequence[Copy]) -> NDArray[np.uint8]:
    """The jobs, and then each block's job. `addresses` has every copy's `Sources` in turn."""
    sources = np.array(addresses, np.int64).reshape(len(copies), len(Sources._fields))
    jobs = np.hstack([sources, np.array(copies, np.int64)])
    owners = np.repeat(np.arange(len(copies), dtype=np.int32), [copy.blocks for copy in copies])
    return np.concatenate([jobs.reshape(-1).view(np.uint8), owners.view(np.uint8)])


@functools.cache
def copier_for(pack: Pack, device: Device) -> Copier | None:
    """Loads the pack's kernels that copy weights, if it has those that this release knows."""
    operators = {operator.signature: operator for operator in operators_for(pack, device)}
    if ONE not in operators or MANY not in operators:
        return None
    return Copier(Binding(operators[ONE], device, {}), Binding(operators[MANY], device, {}))
