"""Models from the Hugging Face Hub: what is downloaded, and what works without a network."""

import shutil

import pytest
from huggingface_hub import _snapshot_download, constants
from huggingface_hub.utils import filter_repo_objects

import precast
from precast.integrations.transformers import from_pretrained
from support.tiny_models import error, logits, tiny_model

NAME, COMMIT = "maker/model", "0123456789" * 4


@pytest.fixture(params=["1GB", "100KB"], ids=["whole", "sharded"])
def repository(request, tmp_path):
    """A model, and the folder of its files, among which its weights are a second time."""
    model, folder = tiny_model("llama", num_hidden_layers=1), tmp_path / "repository"
    model.save_pretrained(folder, max_shard_size=request.param)
    for name in ("consolidated.safetensors", "tokenizer_config.json", "params.json"):
        (folder / name).write_text("{}")
    return model, folder


def test_weights_are_downloaded_once(repository, tmp_path, monkeypatch):
    model, remote = repository
    (snapshot := tmp_path / COMMIT).mkdir()

    def download(name, *, allow_patterns, **_):
        names = [path.name for path in remote.iterdir()]
        for file in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(remote / file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert error(logits(from_pretrained(NAME, device="cpu")), logits(model)) < 0.02
    assert not (snapshot / "consolidated.safetensors").exists()


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / "models--maker--model"


def test_what_transformers_cached_loads_offline(repository, offline_cache):
    model, remote = repository
    others = shutil.ignore_patterns("consolidated*", "tokenizer*", "params*")
    shutil.copytree(remote, offline_cache / "snapshots" / COMMIT, ignore=others)
    (offline_cache / "refs").mkdir()
    (offline_cache / "refs" / "main").write_text(COMMIT)
    entry = _snapshot_download.TreeCacheEntry(size=1, blob_id=COMMIT)
    listing = {path.name: entry for path in remote.iterdir()}
    _snapshot_download.write_tree_cache(str(offline_cache), COMMIT, listing)
    assert error(logits(from_pretrained(NAME, device="cpu")), logits(model)) < 0.02


def test_a_model_that_is_not_cached_is_refused_offline(offline_cache):
    with pytest.raises(precast.InputError, match="out of reach, and it is not cached"):
        from_pretrained(NAME, device="cpu")


def test_a_slip_in_a_local_path_is_not_sent_to_the_hub(offline_cache, tmp_path, monkeypatch):
    download, asked = _snapshot_download.snapshot_download, []

    def watched(name, **options):
        asked.append(not options["local_files_only"])
        return download(name, **options)

    monkeypatch.setattr("huggingface_hub.snapshot_download", watched)
    (tmp_path / "models").mkdir()
    with pytest.raises(precast.InputError, match="models/typo does not exist"):
        from_pretrained("models/typo", device="cpu")
    assert not any(asked)
