"""A machine with the fake driver: the programs that run on it, and the calls that they made."""

import functools
import json
import os
import pickle
import subprocess
from contextlib import ExitStack
from typing import NamedTuple

from precast_build.targets.cuda.architectures import ARCHITECTURES, SMALLEST_SHARED_MEMORY
from support import ROOT
from support.launches import Launched

PATIENCE = 300  # seconds, so that a hang fails its test


class Gpu(NamedTuple):
    name: str
    capability: int
    processors: int
    shared_bytes: int


# No tuning database knows these names.
HOPPER = Gpu("Fake Hopper", 90, 132, ARCHITECTURES["sm_90a"].shared_memory)
AMPERE = Gpu("Fake Ampere", 80, 108, ARCHITECTURES["sm_80"].shared_memory)
ADA = Gpu("Fake Ada", 89, 128, SMALLEST_SHARED_MEMORY)
BLACKWELL = Gpu("Fake Blackwell", 100, 148, ARCHITECTURES["sm_100"].shared_memory)
UNKNOWN = Gpu("Never Heard Of", 121, 47, SMALLEST_SHARED_MEMORY)


def driver_environment(driver, gpus=(HOPPER,), **settings):
    """The settings are those of fake_driver.cc, in lower case."""
    settings["gpus"] = ";".join(":".join(map(str, gpu)) for gpu in gpus)
    variables = {f"FAKE_CUDA_{name.upper()}": str(value) for name, value in settings.items()}
    return variables | {"LD_LIBRARY_PATH": str(driver)}


class Machine(ExitStack):
    def __init__(self, python, driver, folder):
        super().__init__()
        self.python, self.driver, self.folder = python, driver, folder
        self.imports = [ROOT / "tests"]
        self._log = folder / "driver.jsonl"

    def environment(self, **settings):
        """It has no compiler on PATH, and nothing else of the caller's."""
        return driver_environment(self.driver, **{"log": self._log} | settings) | {
            "PATH": "",
            "HOME": str(self.folder),
            "PYTHONPATH": os.pathsep.join(map(str, self.imports)),
            "OPENBLAS_NUM_THREADS": "1",
        }

    def imitate_decoders(self):
        """From now on, `precast check` gets right results from a decoder's kernels."""
        (site := self.folder / "imitating").mkdir()
        (site / "sitecustomize.py").write_text("import support.imitated_decoders\n")
        self.imports.append(site)

    def run(self, *command, **settings):
        return subprocess.run(
            list(map(str, command)),
            env=self.environment(**settings),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def precast(self, *arguments, **settings):
        return self.run(self.python.with_name("precast"), *arguments, **settings)

    def start(self, **settings):
        child = subprocess.Popen(
            [self.python, "-c", "from support.child import serve; serve()"],
            env=self.environment(**settings),
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.enter_context(child)
        self.callback(child.kill)
        return Process(child)

    def calls(self):
        """The driver's calls since the last look."""
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        self._log.unlink(missing_ok=True)
        return [json.loads(line) for line in lines]

    def launches(self):
        """The launches since the last look, each with the tensor maps that were made for it."""
        found, maps = [], []
        for call in self.calls():
            name = call.pop("call")
            if name == "cuTensorMapEncodeTiled":
                maps.append({key: call[key] for key in ("dims", "strides", "box")})
            elif name == "cuLaunchKernelEx":
                found.append(Launched(**call, maps=maps))
                maps = []
        return found


class Process:
    """A running Python program. Its methods are the functions of child.py."""

    def __init__(self, child):
        self._child = child

    def __getattr__(self, name):
        return functools.partial(self._call, name)

    def _call(self, name, *arguments, **keywords):
        __tracebackhide__ = True
        pickle.dump((name, arguments, keywords), self._child.stdin)
        self._child.stdin.flush()
        assert self._child.stdout.peek(), f"{name} crashed with status {self._child.wait()}"
        if isinstance(answer := pickle.load(self._child.stdout), Exception):
            raise answer
        return answer
