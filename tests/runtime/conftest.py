"""The wheel that `ci/test` built, installed where there is nothing else."""

import importlib.metadata
import json
import subprocess
import sys
import venv
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

from support.machine import Machine


@pytest.fixture(scope="session")
def clean_python(tmp_path_factory):
    origin = json.loads(importlib.metadata.distribution("precast").read_text("direct_url.json"))
    wheel = Path(unquote(urlparse(origin["url"]).path))
    assert wheel.is_file(), "the installed precast came from no wheel on this disk: run ci/test"
    folder = tmp_path_factory.mktemp("clean")
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", wheel], check=True)
    return python


@pytest.fixture(scope="session")
def package(clean_python):
    (folder,) = clean_python.parent.parent.glob("lib/*/site-packages/precast")
    return folder


@pytest.fixture
def machine(clean_python, fake_driver, tmp_path):
    with Machine(clean_python, fake_driver, tmp_path) as machine:
        yield machine


@pytest.fixture
def process(machine):
    return machine.start()
