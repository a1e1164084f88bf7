"""What the tests share."""

from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
SMALL_CATALOG = ROOT / "tests" / "catalogs" / "small.toml"
