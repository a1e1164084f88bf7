"""Chooses the files that hold a model's tensors, and refuses a folder that leaves it in doubt."""

import os
import re
from contextlib import suppress
from pathlib import Path

from precast._spec.errors import InputError, UnsupportedError
from precast._spec.quantization import CONFIG, Settings, read_json

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
GGUF_MAGIC = b"GGUF"
GGUF_PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})(?P<end>-of-(?P<count>\d{5})\.gguf)")

_OTHER_WEIGHTS = (".bin", ".pt", ".pth")
_GGUF_NAME = re.compile(r".*\.gguf(\.part\d+of\d+)?", re.IGNORECASE)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_SHARD_NAME = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")


def weight_files(folder: Path, path: Path, base_name: object) -> list[Path]:
    """The safetensors files and indexes to read for `path`, which is `folder` or a file in it."""
    if _gguf_files(path):
        raise UnsupportedError(
            f"{path} holds a GGUF model, whose layers only precast.load_checkpoint reads: "
            "pass a folder with the model's safetensors files"
        )
    for name in _ADAPTER_FILES:
        if (folder / name).exists():
            raise UnsupportedError(
                f"{folder} holds an adapter, {name}, which would not be applied: merge it into "
                "the model, as PEFT's merge_and_unload does, or move the adapter's files away"
            )
    if path != folder and path.name.endswith(_OTHER_WEIGHTS):
        raise UnsupportedError(f"{path} is not a safetensors file: convert it first")
    if path != folder and path.name.endswith((SUFFIX, INDEX_SUFFIX)):
        return _files_with(path)
    if named := _named_by_config(folder):
        return [named] if named.name.endswith(INDEX_SUFFIX) else _files_with(named)
    return _files_in(folder, base_name)


def gguf_file(path: Path) -> Path | None:
    """A file of the GGUF model that `path` names, or None if it names another kind of model."""
    models = {GGUF_PART_NAME.sub(r"\g<stem>\g<end>", file.name): file for file in _gguf_files(path)}
    if len(models) > 1:
        names = ", ".join(file.name for file in models.values())
        raise InputError(f"{path} holds several GGUF models ({names}): pass the file to read")
    return next(iter(models.values()), None)


def _gguf_files(path: Path) -> list[Path]:
    """`path` if it is a GGUF file, or those of a folder that has no safetensors."""
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        if any(any(path.glob(f"[!.]*{suffix}")) for suffix in (SUFFIX, INDEX_SUFFIX)):
            return []
        return sorted(path.glob("[!.]*.gguf"))
    if _GGUF_NAME.fullmatch(path.name):
        return [path]
    with suppress(OSError):  # which the other formats' reader reports
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(GGUF_MAGIC)) == GGUF_MAGIC:  # Ollama names a file by its hash
                    return [path]
    return []


def read_index(index: Path) -> dict[str, Path]:
    """The file in which an index puts each tensor."""
    weight_map = Settings(read_json(index)).section("weight_map").values
    if not weight_map:
        raise InputError(f"{index} has no weight_map: download it again")
    paths = {}
    for file in set(map(str, weight_map.values())):
        paths[file] = _beside(index, file)
    return {name: paths[str(file)] for name, file in weight_map.items()}


def _beside(listing: Path, file: str) -> Path:
    """The path of a file that an index or a config names."""
    if Path(file).is_absolute() or ".." in Path(file).parts or not file.isprintable():
        raise InputError(f"{listing} names {file!r}, which is outside the model's folder")
    return listing.parent / file


def _named_by_config(folder: Path) -> Path | None:
    """The file that transformers reads in place of model.safetensors."""
    config = folder / CONFIG
    name = Settings(read_json(config)).get("transformers_weights") if config.exists() else None
    return None if name is None else _beside(config, str(name))


def _files_with(path: Path) -> list[Path]:
    """Alone, a shard could lack a layer's bias or input scale, and nothing would show it."""
    for index in sorted(path.parent.glob(f"[!.]*{INDEX_SUFFIX}")):
        if path in read_index(index).values():
            return [index]
    return _with_sibling_shards(path)


def _files_in(folder: Path, base_name: object) -> list[Path]:
    stems = [Path(base_name).name, "model"] if isinstance(base_name, str) else ["model"]
    for stem in stems:
        whole, index = folder / (stem + SUFFIX), folder / (stem + INDEX_SUFFIX)
        if _exists(whole) and _exists(index):
            return [_whole_or_index(whole, index)]
        if found := [path for path in (whole, index) if _exists(path)]:
            return found
    if indexes := sorted(folder.glob(f"[!.]*{INDEX_SUFFIX}")):
        return indexes
    if files := sorted(folder.glob(f"[!.]*{SUFFIX}")):
        first_of_each = {_SHARD_NAME.sub(r"\1\3", path.name): path for path in files}
        return [shard for path in first_of_each.values() for shard in _with_sibling_shards(path)]
    if any(any(folder.glob(f"*{suffix}")) for suffix in _OTHER_WEIGHTS):
        raise UnsupportedError(f"{folder} has weights, but not as safetensors: convert them first")
    raise InputError(f"{folder} has no safetensors files: pass the folder of a downloaded model")


def _whole_or_index(whole: Path, index: Path) -> Path:
    """Saving over an earlier model can leave that one's file, or its index and shards, behind."""
    shards = set(read_index(index).values())
    if whole in shards:
        return index
    if all(map(_exists, shards)):
        raise InputError(
            f"{whole.parent} holds two models, {whole.name} and the shards of {index.name}: "
            "remove the stale one, or pass the path of the file or index to read"
        )
    return whole


def _with_sibling_shards(path: Path) -> list[Path]:
    """All the shards that a name such as model-00002-of-00003.safetensors implies."""
    match = _SHARD_NAME.fullmatch(path.name)
    if match is None:
        return [path]
    prefix, digits, rest, count = match[1], len(match[2]), match[3], int(match[4])
    shard_zero = path.with_name(f"{prefix}{0:0{digits}}{rest}")
    shards = [shard_zero] if _exists(shard_zero) else []
    for number in range(1, count + 1):
        shard = path.with_name(f"{prefix}{number:0{digits}}{rest}")
        if _exists(shard):
            shards.append(shard)
        elif number < count or shard_zero not in shards:  # some writers count from 0
            raise InputError(f"the shard {shard} is missing: download the model again")
    return list(dict.fromkeys([*shards, path]))


def _exists(path: Path) -> bool:
    """A broken link counts, so that reading it names the cause."""
    return os.path.lexists(path)
