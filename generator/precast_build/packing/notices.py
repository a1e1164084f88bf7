"""The licences and notices that must travel with a pack's kernels."""

from __future__ import annotations

from pathlib import Path

from precast_build.spec.files import write_atomically
from precast_build.spec.pack_index import read_index
from precast_build.targets.cuda import toolchain

_FOR_EVERY_PACK = Path(__file__).parents[1] / "licenses"
_CUTLASS = "LICENSE.cutlass.txt"


def notices_of(pack: bytes) -> dict[str, bytes]:
    """The texts that this pack needs, by file name."""
    notices = {path.name: path.read_bytes() for path in sorted(_FOR_EVERY_PACK.iterdir())}
    operators = read_index(pack).operators
    if any(variant.source == "cutlass" for row in operators for variant in row.variants):
        notices[_CUTLASS] = toolchain.tvm_file(f"licenses/{_CUTLASS}").read_bytes()
    return notices


def write_notices(pack: bytes, folder: Path) -> None:
    """Also removes the notice of an earlier pack, since a build folder may be used again."""
    notices = notices_of(pack)
    for name, text in notices.items():
        write_atomically(folder / name, text)
    if _CUTLASS not in notices:
        (folder / _CUTLASS).unlink(missing_ok=True)
