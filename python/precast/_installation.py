"""Refuses an installation that mixes runtimes. They share one folder, and overwrite each other."""

import re
from pathlib import Path

_RUNTIME = re.compile(r"(precast(?:_cu\d+)?)-.*\.dist-info")


def require_one_runtime(site: Path) -> None:
    found = (_RUNTIME.fullmatch(path.name) for path in site.glob("precast*.dist-info"))
    names = sorted({match[1].replace("_", "-") for match in found if match})
    if len(names) > 1:
        raise ImportError(
            f"{' and '.join(names)} are installed together, and overwrite each other's files: "
            f"run `pip uninstall {' '.join(names)}`, then install only one of them"
        )


require_one_runtime(Path(__file__).parent.parent)
