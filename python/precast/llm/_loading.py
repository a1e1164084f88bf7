"""From a model's files to a `Model`. All that can be refused quickly comes before the weights."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from precast._hub import locate
from precast._spec.errors import InputError, blaming
from precast._spec.quantization import CONFIG, read_json
from precast.checkpoints import _open_gguf
from precast.checkpoints._files import gguf_file
from precast.llm import _chat, _tokenizer
from precast.llm._cache_type import checked_cache_type, settings_and_cache_type
from precast.llm._config import Config
from precast.llm._description import Decoder, describe, text_config
from precast.llm._intake import Intake
from precast.llm._layers import read_weights
from precast.llm._model import Model
from precast.llm._options import Options
from precast.llm._place import Place
from precast.llm._prompts import Encoder
from precast.llm._safetensors import SafetensorsSource
from precast.llm._sampling import read_sampling
from precast.llm._source import Source

PathLike = str | os.PathLike[str]

_GENERATION_CONFIG = "generation_config.json"
_TEXT_FILES = [*_tokenizer.FILES, *_chat.FILES]


class Outline(NamedTuple):
    """A model without its weights."""

    decoder: Decoder
    intake: Intake
    max_batch: int
    dtype: str
    cache_dtype: str
    open_source: Callable[[], Source]  # which may download them

    def load(self, place: Place, progress: bool | None = None) -> Model:
        decoder, layers = self.decoder, len(self.decoder.blocks)
        place.check(decoder, self.dtype, self.cache_dtype)
        source = self.open_source()
        is_hidden = None if progress is None else not progress
        with tqdm(desc="Loading", total=layers, unit="layer", disable=is_hidden) as bar:
            weights = read_weights(decoder, source, place, self.cache_dtype, bar.update)
        return Model(decoder, weights, place, self.intake, self.max_batch)


def read_outline(
    path: PathLike,
    options: Options,
    *,
    tokenizer: PathLike | None,
    applies_generation_config: bool,
    revision: str | None,
) -> Outline:
    files = locate(path, revision, _TEXT_FILES, with_weights=False)
    text_folder = None
    if tokenizer is not None:
        text_folder = _folder_of(locate(tokenizer, None, _TEXT_FILES, with_weights=False))
    if (file := gguf_file(files)) is not None:
        return _outline_of_gguf(file, text_folder, options)
    return _outline(path, _folder_of(files), text_folder, options, applies_generation_config)


def _outline(
    path: PathLike,
    folder: Path,
    text_folder: Path | None,
    options: Options,
    applies_generation_config: bool,
) -> Outline:
    if not (folder / CONFIG).exists():
        raise InputError(f"{folder} has no {CONFIG}: pass the folder of a transformers model")
    values = read_json(folder / CONFIG)
    with blaming(str(folder / CONFIG)):
        family, config = text_config(values)
        decoder = describe(family, config)

    encoder = _encoder_in(text_folder or folder, decoder)
    end_token = encoder.tokenizer.end_token
    # Early models keep their generation settings among the others.
    stated = _tokenizer.read_optional_json(folder / _GENERATION_CONFIG)
    with blaming(str(folder / (_GENERATION_CONFIG if stated else CONFIG))):
        generation = Config(stated) if stated else config
        sampling = read_sampling(generation, config, end_token, applies_generation_config)

    dtype = options.dtype or decoder.dtype
    settings, cache_dtype = settings_and_cache_type(folder, options.cache_dtype, dtype)

    def open_source() -> Source:
        files = locate(path, folder.name, [])  # On the Hub, that name is the commit.
        return SafetensorsSource(files, settings, options, dtype)

    intake = Intake(encoder, sampling, decoder.context, options.cache_tokens)
    return Outline(decoder, intake, options.max_batch, dtype, cache_dtype, open_source)


def _outline_of_gguf(path: Path, text_folder: Path | None, options: Options) -> Outline:
    file = _open_gguf(path)
    # Imported here, since they need the optional package that has opened the file.
    from precast.llm._gguf.description import describe_file
    from precast.llm._gguf.source import GgufSource
    from precast.llm._gguf.vocabulary import Vocabulary

    with blaming(str(path)):
        decoder, vocabulary = describe_file(file), Vocabulary(file)
        own = vocabulary.tokenizer() if text_folder is None else None
    if own is not None:
        template = _chat.stated_template(file.metadata.get("tokenizer.chat_template"), own, path)
        encoder = Encoder(own, template, decoder.vocabulary)
    else:
        assert text_folder is not None
        encoder = _encoder_in(text_folder, decoder)
    ends = Config({"eos_token_id": vocabulary.end_tokens()})
    sampling = read_sampling(ends, ends, encoder.tokenizer.end_token, applies=False)
    dtype = options.dtype or decoder.dtype
    source = GgufSource(file, decoder.family, options, dtype)
    cache_dtype = checked_cache_type(options.cache_dtype, dtype)
    intake = Intake(encoder, sampling, decoder.context, options.cache_tokens)
    return Outline(decoder, intake, options.max_batch, dtype, cache_dtype, lambda: source)


def _encoder_in(folder: Path, decoder: Decoder) -> Encoder:
    tokenizer = _tokenizer.read_tokenizer(folder)
    return Encoder(tokenizer, _chat.read_template(folder, tokenizer), decoder.vocabulary)


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent
