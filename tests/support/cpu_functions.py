"""A catalog of users' functions for the CPU."""

from precast._packs.cpu import supported_instruction_sets

FUNCTIONS = """
from tvm import te

def shares(x, m, n):
    k = te.reduce_axis((0, n))
    total = te.compute((m,), lambda i: te.sum(x[i, k], axis=k))
    return te.compute((m, n), lambda i, j: x[i, j] / total[i])
"""
REFERENCES = """
def right(x):
    return x / x.sum(axis=1, keepdims=True)

def wrong(x):
    return x / x.sum(axis=0, keepdims=True)
"""
TABLE = """
[[operator]]
kind = "custom"
name = "{}"
dtype = "float32"
function = "functions.py:shares"
dynamic = ["m"]
cases = [{{ m = 3, n = 4 }}]
operands = {{ x = {{ shape = ["m", "n"], range = [1, 2] }}, y = {{ shape = ["m", "n"], role = "output" }} }}
"""  # noqa: E501


def catalog_of_functions(folder, **references):
    (folder / "functions.py").write_text(FUNCTIONS)
    (folder / "references.py").write_text(REFERENCES)
    text = f'version = 1\narchitectures = ["{supported_instruction_sets()[-1]}"]\n'
    for name, reference in references.items():
        text += TABLE.format(name) + f'reference = "references.py:{reference}"\n' * bool(reference)
    (folder / "all.toml").write_text(text)
    return folder / "all.toml"
