"""What the tests share."""

import mmap
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
SMALL_CATALOG = ROOT / "tests" / "catalogs" / "small.toml"
ATTENTION_CATALOG = ROOT / "tests" / "catalogs" / "tiny_attention.toml"
EXPERTS_CATALOG = ROOT / "tests" / "catalogs" / "tiny_experts.toml"


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


GOLDEN = ROOT.resolve().parent / "shared" / "checkpoints"  # tests skip where it is absent
STORED = ROOT / "tests" / "stored" / "0.1.0"  # files that this release wrote: never rewrite them
