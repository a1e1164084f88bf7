"""Compiles the programs of exported_cases.py and a pack, for tests/gpu/test_exported.py."""

import argparse
from pathlib import Path

import torch
from torch import nn

from precast.torch import coverage
from precast_build.commands.compiling.command import Job, compile_model
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from support import check_cases
from support import exported_cases as cases
from support.shared_kernel_cases import CASES, compiled_and_right

USUAL = ["text-float16", "images-float16", "text-bfloat16"]
USUAL += [f"{name}-float32" for name in ("elements", "imported", "rows", "windows")]


@torch.no_grad()
def write_backend_pack(path, architecture):
    """For the models of shared_kernel_cases.py."""
    models = nn.ModuleList(compiled_and_right(name, 2) for name in CASES)
    coverage(models).write_catalog(catalog := path.with_suffix(".toml"), architecture)
    path.write_bytes(build_pack(load_catalog(catalog), []))


def write_checked_models(folder, architecture):
    """Those of check_cases.py."""
    folder.mkdir(exist_ok=True)
    for name in check_cases.USUAL:
        path = folder / f"{name}.precast"
        program = check_cases.save(name, path.with_suffix(".pt2"))
        compile_model(Job(program, path, folder / "tuning", [architecture]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=USUAL)
    parser.add_argument("--architecture", default="sm_90a")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    write_backend_pack(arguments.folder / "backend.pack", arguments.architecture)
    write_checked_models(arguments.folder / "checked", arguments.architecture)
    for stem in arguments.models:
        (name, dtype), path = stem.split("-"), arguments.folder / f"{stem}.precast"
        program = cases.save(name, path.with_suffix(".pt2"), getattr(torch, dtype))
        torch.save(cases.made(name).state_dict(), path.with_suffix(".pt"))
        compile_model(Job(program, path, arguments.folder / "tuning", [arguments.architecture]))


if __name__ == "__main__":
    main()
