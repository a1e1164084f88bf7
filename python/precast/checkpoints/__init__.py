"""Reads the quantised layers of other tools' checkpoints. Its modules are private."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from precast._spec.errors import UnsupportedError

if TYPE_CHECKING:
    from precast.checkpoints._checkpoint import Checkpoint
    from precast.checkpoints._gguf.checkpoint import GgufCheckpoint

__all__ = ["load_checkpoint"]


def load_checkpoint(path: str | os.PathLike[str]) -> Checkpoint | GgufCheckpoint:
    """A model's quantised layers, as a lazy mapping from layer name to `QuantizedWeight`.

    `path` is the model's folder, a safetensors file in it, or a GGUF file. Each lookup reads one
    layer from disk, and nothing is cached. The mapping's `bias(name)` gives a layer's bias, and
    `activation(name)` how its inputs are quantised. Either may be None.

    A GGUF file's layers keep llama.cpp's names and layouts. In models such as Llama, the rows of
    its q and k projections are in another order than in transformers.
    """
    # Imported here to keep `import precast` quick.
    from precast._arrays.safetensors import as_path
    from precast.checkpoints._checkpoint import Checkpoint
    from precast.checkpoints._files import gguf_file

    file = gguf_file(as_path(path))
    return Checkpoint(path) if file is None else _open_gguf(file)


def _open_gguf(file: Path) -> GgufCheckpoint:
    try:
        from precast.checkpoints._gguf.checkpoint import GgufCheckpoint
    except ImportError as error:
        raise UnsupportedError(
            f"reading {file} needs the gguf package ({error}): run `pip install 'gguf>=0.19'`"
        ) from error
    return GgufCheckpoint(file)
