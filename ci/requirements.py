"""Prints the wheel's build requirements, and those of the dependency groups that are named."""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
groups = [project["dependency-groups"][name] for name in sys.argv[1:]]
for requirements in (project["build-system"]["requires"], *groups):
    print(*requirements, sep="\n")
