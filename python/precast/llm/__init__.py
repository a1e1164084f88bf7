"""Text from a language model, on Precast's operators and without torch. Its modules are private."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING, Any

from precast._spec.errors import UnsupportedError

if TYPE_CHECKING:
    from precast.llm._loading import Outline
    from precast.llm._model import Model
    from precast.llm._place import Place

__all__ = ["load"]

_TOKENIZERS = "'tokenizers<1'"  # as a shell passes it to pip
_EXTRA = ("huggingface_hub", "jinja2", "tokenizers", "tqdm")


def load(
    path: str | os.PathLike[str],
    device: Any = "cuda",
    *,
    weights: str | None = None,
    group_size: int | None = None,
    head: str | None = None,
    dtype: Any = None,
    cache_dtype: Any = None,
    cache_tokens: int | None = None,
    max_batch: int = 16,
    tokenizer: str | os.PathLike[str] | None = None,
    generation_config: bool = True,
    revision: str | None = None,
    progress: bool | None = None,
) -> Model:
    """A model with its tokenizer. `device` is "cuda", "cuda:N" or "cpu".

    Args:
        path: The model's folder, a safetensors file in it, its name on the Hub, or a GGUF file.
        weights: A weight type, such as "int4", to which a float checkpoint's layers are rounded.
        group_size: The columns that share a scale, for `weights`. -1 is one scale a row.
        head: A weight type, such as "int8", to which a float head is rounded.
        dtype: "bfloat16" or "float16", for activations and for weights that are not quantised.
        cache_dtype: That type or "fp8_e4m3". Left out, it is what the checkpoint declares.
        cache_tokens: The most tokens that one call keeps in its cache at a time.
        max_batch: The most prompts that run together. The others wait for their turn.
        tokenizer: A folder or a name on the Hub, whose tokenizer and chat template to use.
        generation_config: Whether the model's own sampling settings are the defaults.
        revision: A branch, tag or commit on the Hub.
        progress: Whether to show a bar while loading. Left out, a terminal gets one.
    """
    outline, place = _begin(
        path,
        device,
        tokenizer=tokenizer,
        generation_config=generation_config,
        revision=revision,
        weights=weights,
        group_size=group_size,
        head=head,
        dtype=dtype,
        cache_dtype=cache_dtype,
        cache_tokens=cache_tokens,
        max_batch=max_batch,
    )
    return outline.load(place, progress)


def _begin(
    path: str | os.PathLike[str],
    device: Any,
    *,
    tokenizer: str | os.PathLike[str] | None,
    generation_config: bool,
    revision: str | None,
    **others: Any,
) -> tuple[Outline, Place]:
    """All of `load` that comes before the weights."""
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        wanted = " ".join(missing).replace("tokenizers", _TOKENIZERS)
        raise UnsupportedError(
            f"precast.llm needs the packages of the extra `llm`: pip install {wanted}"
        )
    # Imported here, since `import precast` needs none of those, and a GPU starts up meanwhile.
    from precast.llm._options import Options

    options = Options.checked(**others)
    place = _place_of(device)
    _require_known_tokenizers()
    from precast.llm._loading import read_outline

    outline = read_outline(
        path,
        options,
        tokenizer=tokenizer,
        applies_generation_config=generation_config,
        revision=revision,
    )
    return outline, place


def _require_known_tokenizers() -> None:
    import tokenizers

    if not tokenizers.__version__.startswith("0."):
        raise UnsupportedError(
            f"tokenizers {tokenizers.__version__} has another interface than precast.llm uses: "
            f"pip install {_TOKENIZERS}"
        )


def _place_of(device: Any) -> Place:
    from precast._operators.matmul.preparation import parse_device
    from precast.llm._cpu import Cpu
    from precast.llm._gpu import Gpu

    ordinal = parse_device(device)
    return Cpu() if ordinal is None else Gpu(ordinal)
