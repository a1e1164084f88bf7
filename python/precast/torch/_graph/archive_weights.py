"""Reads a saved program's weights as plain bytes, so that nothing in the file is unpickled."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch._export.serde import serialize

from precast._spec.errors import InputError

_LISTS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")


def load_weights(path: Path) -> dict[str, torch.Tensor]:
    """Its parameters, buffers and constants, on the CPU and by their names in the model."""
    weights = {}
    with zipfile.ZipFile(path) as archive:
        entries = map(PurePosixPath, archive.namelist())
        lists = [entry for entry in entries if any(map(entry.match, _LISTS))]
        if not lists:
            raise InputError("its weights are pickled, as they were before torch 2.9")
        for entry in lists:
            storages: dict[str, bytearray] = {}  # Tied weights share one.
            for name, facts in json.loads(archive.read(str(entry)))["config"].items():
                if facts["use_pickle"]:
                    raise InputError(f"{name} is no plain tensor, but a pickled object")
                if (file := str(entry.parent / facts["path_name"])) not in storages:
                    storages[file] = bytearray(archive.read(file))
                weights[name] = _tensor(storages[file], facts["tensor_meta"], name)
    return weights


def _tensor(storage: bytearray, facts: Any, name: str) -> torch.Tensor:
    dtype = serialize.deserialize_scalar_type(facts["dtype"])
    shape, strides = ([size["as_int"] for size in facts[key]] for key in ("sizes", "strides"))
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    if not storage:
        raise InputError(f"{name} has no values, as on the meta device")
    flat = torch.frombuffer(storage, dtype=dtype)
    return flat.as_strided(shape, strides, facts["storage_offset"]["as_int"])
