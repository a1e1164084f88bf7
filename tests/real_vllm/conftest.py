"""These tests need the environment that ci/test-vllm makes. Elsewhere they are not collected."""

import importlib.util
import logging.handlers

import pytest

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    from support import vllm_process  # which keeps vLLM off the network


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    with vllm_process.as_rank(0, 1, tmp_path_factory.mktemp("rank")):
        yield


@pytest.fixture
def log(monkeypatch):
    """Gives the plug-in's warnings."""
    from vllm import logger

    logger._print_warning_once.cache_clear()
    handler = logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    monkeypatch.setattr(logging.getLogger("vllm.precast"), "handlers", [handler])
    return lambda: [record.getMessage() for record in handler.buffer]
