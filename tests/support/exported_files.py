"""Compiles the programs of exported_cases.py for tests/gpu/test_exported.py."""

import argparse
from pathlib import Path

import torch

from precast_build.commands.compiling.command import Job, compile_model
from support import exported_cases as cases

USUAL = ["text-float16", "images-float16", "text-bfloat16"]
USUAL += [f"{name}-float32" for name in ("elements", "imported", "rows", "windows")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=USUAL)
    parser.add_argument("--architecture", default="sm_90a")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for stem in arguments.models:
        (name, dtype), path = stem.split("-"), arguments.folder / f"{stem}.precast"
        program = cases.save(name, path.with_suffix(".pt2"), getattr(torch, dtype))
        torch.save(cases.made(name).state_dict(), path.with_suffix(".pt"))
        compile_model(Job(program, path, arguments.folder / "tuning", [arguments.architecture]))


if __name__ == "__main__":
    main()
