"""Builds the C and C++ programs of tests/runtime from the wheel's header and library alone."""

import os
import subprocess

from support import ROOT


def compiled(name, package, tmp_path_factory):
    path, library = tmp_path_factory.mktemp("c") / "program", package / "lib"
    command = [os.environ.get("CC", "cc"), "-std=c99"]
    if name.endswith(".cc"):
        command = [os.environ.get("CXX", "c++"), "-std=c++11"]
    command += ["-pedantic", "-Wall", "-Wextra", "-Werror", "-pthread"]
    command += [ROOT / "tests" / "runtime" / name, "-I", package / "include", "-o", path]
    subprocess.run(
        [*command, "-L", library, "-lprecast", "-ldl", f"-Wl,-rpath,{library}"], check=True
    )
    return path
