"""From a model's files to a `Model`. All that can be refused quickly comes before the weights."""

from __future__ import annotations

import os

from tqdm import tqdm

from precast._hub import locate
from precast._spec.errors import InputError, UnsupportedError, blaming
from precast._spec.quantization import CONFIG, read_json
from precast.checkpoints._files import gguf_file
from precast.llm import _chat, _tokenizer
from precast.llm._cache_type import settings_and_cache_type
from precast.llm._config import Config
from precast.llm._description import describe, text_config
from precast.llm._layers import read_weights
from precast.llm._model import Model
from precast.llm._options import Options
from precast.llm._place import Place
from precast.llm._prompts import Encoder
from precast.llm._sampling import read_sampling
from precast.llm._source import Source

_GENERATION_CONFIG = "generation_config.json"


def load_model(
    path: str | os.PathLike[str],
    place: Place,
    options: Options,
    applies_generation_config: bool,
    revision: str | None,
    progress: bool | None,
) -> Model:
    files = locate(path, revision, [*_tokenizer.FILES, *_chat.FILES], with_weights=False)
    folder = files if files.is_dir() else files.parent
    if gguf_file(files) is not None:
        raise UnsupportedError(f"{files} holds a GGUF model: pass a model in safetensors files")
    if not (folder / CONFIG).exists():
        raise InputError(f"{folder} has no {CONFIG}: pass the folder of a transformers model")
    values = read_json(folder / CONFIG)
    with blaming(str(folder / CONFIG)):
        family, config = text_config(values)
        decoder = describe(family, config)

    tokenizer = _tokenizer.Tokenizer(folder)
    encoder = Encoder(tokenizer, _chat.read_template(folder, tokenizer), decoder.vocabulary)
    # Early models keep their generation settings among the others.
    stated = _tokenizer.read_optional_json(folder / _GENERATION_CONFIG)
    with blaming(str(folder / (_GENERATION_CONFIG if stated else CONFIG))):
        generation = Config(stated) if stated else config
        sampling = read_sampling(generation, config, tokenizer.end_token, applies_generation_config)

    dtype = options.dtype or decoder.dtype
    settings, cache_dtype = settings_and_cache_type(folder, options.cache_dtype, dtype)
    place.check(decoder, dtype, cache_dtype)
    files = locate(path, folder.name, [])  # On the Hub, that name is the commit.
    source = Source(files, settings, options, dtype)
    is_hidden = None if progress is None else not progress
    with tqdm(desc="Loading", total=len(decoder.blocks), unit="layer", disable=is_hidden) as bar:
        weights = read_weights(decoder, source, place, cache_dtype, bar.update)
    return Model(decoder, weights, place, encoder, sampling, options)
