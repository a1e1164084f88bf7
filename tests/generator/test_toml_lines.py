"""The line that a catalog's message gives for a key."""

import pytest

from precast_build.packing.toml_lines import line_of

TEXT = """\
text = '''
[[operator]]
a = 1'''  # a = "[
[[operator]]  # ]
"Kind" = "a \\" # ] {"
cases = [
    { m = 1.5e+3, n = [1,
        2], empty = {} },  # }

    { m = 1979-05-27 07:32:00Z, n = [[1], [
        2]] },
]
knobs.threads = []
[[operator]]
[ operator . operands ]
x = { shape = \"""a
\"""\", role = 2,
  dtype = 1,
}
[[operator.launches]]
[[operator.launches]]
grid = 1
"""


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("key", "line"),
    [
        ("text", 1),
        ("a", None),
        ("operator[0]", 4),
        ("operator[0].kind", 5),
        ("operator[0].missing", 4),
        ("operator[0].cases[0].n[1]", 8),
        ("operator[0].cases[0].empty", 8),
        ("operator[0].cases[1].m", 10),
        ("operator[0].cases[1].n[1][0]", 11),
        ("operator[0].knobs.threads", 13),
        ("operator[1].operands", 15),
        ("operator[1].operands.x.role", 17),
        ("operator[1].operands.x.dtype", 18),
        ("operator[1].launches[1].grid", 22),
        ("operator[1].launches[0].grid", 20),
    ],
)
def test_a_key_has_its_own_line_or_that_of_its_table(key, line, ending):
    assert line_of(TEXT.replace("\n", ending), key) == line
