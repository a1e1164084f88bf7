"""Writes a model's files into a folder, so that a failure leaves an earlier model whole."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from numpy.typing import NDArray

from precast._arrays.safetensors import write_tensors
from precast._spec.errors import InputError
from precast._spec.files import replacing
from precast._spec.quantization import CONFIG, SIDE_FILES
from precast._spec.quantization.own_form import FILE_STEM
from precast.checkpoints._files import INDEX_SUFFIX, SUFFIX, read_index

USUAL_STEM = "model"
_WEIGHT_FILE = re.compile(
    rf"({USUAL_STEM}|{FILE_STEM})(-\d{{5}}-of-\d{{5}})?\.safetensors(\.index\.json)?"
)


def write_model(
    folder: Path,
    small_files: Mapping[str, bytes],
    tensors: dict[str, NDArray[Any]],
    *,
    stem: str,
    max_shard_size: int | str,
    originals: Iterable[Path],
) -> None:
    """Replaces the model in a folder, and leaves its other files, such as a tokenizer's.

    `originals` are folders whose models must not be replaced.
    """
    try:
        split = split_state_dict_into_shards_factory(
            tensors,
            get_storage_size=lambda array: array.nbytes,
            filename_pattern=stem + "{suffix}.safetensors",
            max_shard_size=max_shard_size,
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f'max_shard_size is {max_shard_size!r}: pass a number of bytes, or one such as "5GB"'
        ) from error
    small_files = dict(small_files)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _check_no_rivals(folder, stem)
        earlier = _model_files(folder)
        # Without an index, vLLM reads every safetensors file in the folder.
        if split.is_sharded or set(folder.glob(f"*{SUFFIX}")).difference(earlier):
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            small_files[stem + INDEX_SUFFIX] = json.dumps(index, indent=2).encode()
        for original in originals:
            _check_spared(earlier, original)
        # No file takes its place until all are written.
        with ExitStack() as stack:
            for name, content in small_files.items():
                file = stack.enter_context(replacing(folder / name))
                file.write(content)
                file.flush()
            for name, keys in split.filename_to_tensors.items():
                file = stack.enter_context(replacing(folder / name))
                write_tensors(file, {key: tensors[key] for key in keys}, {"format": "pt"})
                file.flush()
        for path in earlier:
            if path.name not in small_files and path.name not in split.filename_to_tensors:
                path.unlink()
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}") from error


def _model_files(folder: Path) -> list[Path]:
    """The files that a reader would take for a part of the next model too."""
    shards: set[Path] = set()  # which an index may give any names
    with suppress(InputError):
        shards.update(read_index(folder / (USUAL_STEM + INDEX_SUFFIX)).values())
    return [
        path
        for path in folder.iterdir()
        if path.name in (CONFIG, *SIDE_FILES)
        or _WEIGHT_FILE.fullmatch(path.name)
        or (path in shards and path.suffix == SUFFIX)
    ]


def _check_no_rivals(folder: Path, stem: str) -> None:
    rivals = list(folder.glob("adapter_config.json"))
    if stem != USUAL_STEM:
        rivals += folder.glob("pytorch_model*.bin")
    if rivals:
        raise InputError(
            f"{folder} holds {rivals[0].name}, which transformers would load with the new config: "
            "save to another folder"
        )


def _check_spared(earlier: list[Path], original: Path) -> None:
    """Links count, since writing follows them."""
    precious = {os.path.realpath(path) for path in _model_files(original)}
    if any(os.path.realpath(path) in precious for path in earlier):
        raise InputError(
            f"saving there would replace the model in {original}, which this one was made from "
            "and cannot restore: save to another folder"
        )
