"""Finds and reads a model's JSON files, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.spec.errors import InputError
from precast_build.spec.quantization import CONFIG, SIDE_FILES
from precast_build.spec.quantization.values import parse_json

_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_FILE_SUFFIXES = (".json", ".toml", *_TENSOR_SUFFIXES)


def find_files(model: str, *, with_side_files: bool) -> tuple[Path, dict[str, dict[str, Any]]]:
    """The path of a model's config, and the content of that and its side files by usual name."""
    side_names = SIDE_FILES if with_side_files else ()
    path = Path(model).expanduser()
    if path.suffix in _TENSOR_SUFFIXES and path.is_file():
        raise BuildError(
            f"{model} holds a model's tensors, but a catalog is made from its config: "
            f"give the model's {CONFIG}, its folder or its Hugging Face id"
        )
    if _is_hub_id(model, path):
        paths = _download(model, side_names)
    else:
        paths = {CONFIG: path / CONFIG if path.is_dir() else path}
        if paths[CONFIG].name == CONFIG:  # a file of another name need not be its neighbours'
            beside = {name: paths[CONFIG].with_name(name) for name in side_names}
            paths |= {name: side for name, side in beside.items() if os.path.lexists(side)}
    return paths[CONFIG], {name: _read(found) for name, found in paths.items()}


def _is_hub_id(model: str, path: Path) -> bool:
    """Whether a name may go to the Hub. One that starts with a local folder is a mistyped path."""
    if os.path.lexists(path) or path.suffix in _FILE_SUFFIXES:
        return False
    try:  # a build from a checkout does without the Hub's client
        from huggingface_hub.utils import HFValidationError, validate_repo_id
    except ImportError:
        raise BuildError(
            f"{model}: no such file or folder. To read it as a Hugging Face id, "
            "run `pip install huggingface_hub`"
        ) from None
    try:
        validate_repo_id(model)
    except HFValidationError:
        return False
    if len(path.parts) > 1 and os.path.lexists(path.parent):
        raise BuildError(
            f"{model}: no such folder or file in {path.parent}/. Check the name; "
            "to read it as a Hugging Face id, run the command in another folder"
        )
    return True


def _download(model: str, side_names: tuple[str, ...]) -> dict[str, Path]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        paths = {CONFIG: Path(hf_hub_download(model, CONFIG))}
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        raise BuildError(
            f"{model}: no such file or folder, and Hugging Face gave no config.json for that id. "
            f"Check the name, and run `hf auth login` if the model is gated. The hub said: {error}"
        ) from None
    for name in side_names:
        try:
            paths[name] = Path(hf_hub_download(model, name))
        except EntryNotFoundError:
            continue
        except Exception as error:
            raise BuildError(
                f"{model}: Hugging Face did not say whether there is a {name}, which may name the "
                f"model's format. Try again, or give --format. The hub said: {error}"
            ) from None
    return paths


def _read(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), str(path))
    except OSError as error:
        raise BuildError(f"{path}: cannot read the model's config: {error.strerror}") from None
    except InputError as error:
        raise BuildError(str(error)) from None
