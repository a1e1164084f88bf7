"""Prints the wheel's build requirements, and those of the dependency groups that are named.

With --only, just the groups'.
"""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
groups = [project["dependency-groups"][name] for name in sys.argv[1:] if name != "--only"]
if "--only" not in sys.argv:
    groups.insert(0, project["build-system"]["requires"])
for requirements in groups:
    print(*requirements, sep="\n")
