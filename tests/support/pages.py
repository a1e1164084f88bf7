"""The programs in the pages under docs/."""

import re

from support import ROOT


def python_blocks(page):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
