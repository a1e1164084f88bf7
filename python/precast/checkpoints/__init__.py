"""Reads the quantised layers of other tools' checkpoints. Its modules are private."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from precast.checkpoints._checkpoint import Checkpoint

__all__ = ["load_checkpoint"]


def load_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """A model's quantised layers, as a lazy mapping from layer name to `QuantizedWeight`.

    `path` is the model's folder, or a safetensors file in it. Each lookup reads one layer from
    disk, and nothing is cached. The mapping's `bias(name)` gives a layer's bias, and
    `activation(name)` how its inputs are quantised. Either may be None.
    """
    # Imported here to keep `import precast` quick.
    from precast.checkpoints._checkpoint import Checkpoint

    return Checkpoint(path)
