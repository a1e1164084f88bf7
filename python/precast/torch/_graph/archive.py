"""Loads a saved program for its graph alone."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree


def load_program(path: Path) -> torch.export.ExportedProgram:
    """torch refuses a program unless the classes of its inputs and results are registered.

    Those are often a model library's own. The graph does not need them, so empty ones stand in.
    """
    for name in set(_container_names(path)) - set(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE):
        pytree.register_pytree_node(
            *(type(name, (), {}), _refuse, _refuse),
            serialized_type_name=name,
            to_dumpable_context=lambda context: context,
            from_dumpable_context=lambda context: context,
        )
    return torch.export.load(path)


def _container_names(path: Path) -> Iterator[str]:
    with zipfile.ZipFile(path) as archive:
        for entry in (name for name in archive.namelist() if _is_graph(name)):
            for module in json.loads(archive.read(entry))["graph_module"]["module_call_graph"]:
                for key in ("in_spec", "out_spec") if module.get("signature") else ():
                    _, tree = json.loads(module["signature"][key])
                    yield from _names_in(tree)


def _is_graph(name: str) -> bool:
    return PurePosixPath(name).match("models/*.json")


def _names_in(tree: dict[str, Any]) -> Iterator[str]:
    if tree["type"] is not None:
        yield tree["context"] if tree["type"] == "collections.namedtuple" else tree["type"]
    for child in tree["children_spec"]:
        yield from _names_in(child)


def _refuse(*arguments: Any) -> NoReturn:
    raise TypeError("this program was loaded for its graph: load it with its own classes to run it")
