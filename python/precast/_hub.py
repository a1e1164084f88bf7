"""Finds a model's files, and downloads those that loading needs."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from precast._arrays.safetensors import as_path
from precast._spec.errors import InputError
from precast._spec.quantization import Settings, read_json

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def locate(
    path: str | os.PathLike[str],
    revision: str | None,
    others: Sequence[str],
    with_weights: bool = True,
) -> Path:
    """The local folder or file that `path` names, or the folder of a model from the Hub.

    `others` has patterns for the files to download besides the configs and the weights.
    """
    place = as_path(path)
    if place.exists():
        return place
    absent = f"{place} does not exist: pass a model's folder, or its name on the Hub"
    if not isinstance(path, str):
        raise InputError(absent)
    # Imported here, since that takes a third of a second, and a local model does without it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(path)
    except HFValidationError:
        raise InputError(absent) from None
    # "models/typo" is a slip where "models" is a folder, and is nothing to tell the Hub.
    looks_local = "/" in path and place.parent.is_dir()

    def download(patterns: list[str], revision: str | None) -> Path:
        try:
            folder = snapshot_download(
                path,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns="*/*",
                local_files_only=looks_local,
            )
        except LocalEntryNotFoundError as error:
            # Another tool may have cached just what it needed. Loading shows whether that will do.
            folder = getattr(error, "snapshot_path", None)
            if folder is None and looks_local:
                raise InputError(f"{absent}, from outside {place.parent.parent}") from error
            if folder is None:
                raise InputError(
                    f"{absent}. The Hub is out of reach, and it is not cached"
                ) from error
        except RepositoryNotFoundError as error:
            raise InputError(f"{absent}. For a private or gated model, log in first") from error
        return Path(folder)

    if not with_weights:
        return download(["*config.json", *others], revision)
    folder = download(["*config.json", _INDEX, _WHOLE, *others], revision)
    if (folder / _WHOLE).exists():
        return folder
    # Some repositories hold the same weights twice, so the index decides if there is one.
    patterns = ["*.safetensors", "*.safetensors.index.json"]
    if (folder / _INDEX).exists():
        shards = Settings(read_json(folder / _INDEX)).section("weight_map").values.values()
        patterns = sorted({glob.escape(str(shard)) for shard in shards})
    return download(patterns, revision=folder.name)
