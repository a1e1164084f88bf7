"""The runtime's folders import only downwards, and never the builder or its tools."""

import ast
import sys

from support import ROOT

PACKAGE = ROOT / "python" / "precast"

# A part may import itself and the parts on the lines below it. A module belongs to the part with
# the longest name that it starts with.
LAYERS = """
    __main__
    __init__
    _cli
    _survey _bench _inventory
    _bench.routines _bench.custom _bench.moe _bench.decoder
    _bench.matmul _bench.rows
    _bench.examiner
    _bench.supervisor
    bitblas integrations.transformers integrations.vllm llm
    integrations
    torch.__init__
    torch._graph
    torch
    _ops checkpoints _hub _models
    _operators.attention _operators.gated
    _operators.rope
    _operators.decoder _operators.moe _operators.norm _operators.sampling
    _operators.kernels
    _operators.routines _operators.named _operators.operands
    _operators.matmul
    _operators
    _packs _weights
    _arrays
    _driver
    _native _installation
    _spec
"""
HEIGHTS = {
    part: height
    for height, line in enumerate(reversed(LAYERS.splitlines()))
    for part in line.split()
}
EXCEPTIONS = {
    # A transformers model's `save_pretrained` imports the writer if it has quantised layers.
    ("torch._pretrained_methods", "integrations.transformers._saving"),
}
# The libraries that each part may import, besides NumPy, ml_dtypes and the standard library.
LIBRARIES = {
    "_survey": {"torch"},
    "_bench.routines": {"torch"},
    "bitblas": {"torch"},
    "integrations.transformers": {"torch", "transformers", "huggingface_hub"},
    "integrations.vllm": {"torch", "vllm"},
    "torch._graph": {"torch", "sympy"},
    "torch": {"torch"},
    "checkpoints": {"gguf"},
    "llm": {"tokenizers", "jinja2", "tqdm"},
    "_hub": {"huggingface_hub"},
    "_operators.routines": {"torch"},
}


def part_of(name):
    """The part of a module, or of a name in one."""
    return max((part for part in HEIGHTS if f"{name}.".startswith(f"{part}.")), key=len)


def imports():
    """Each module with each dotted name that it imports, also inside functions."""
    for path in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        if part_of(module) == "_spec":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def test_parts_import_only_downwards():
    upward = set()
    for module, name in imports():
        library, _, inner = name.partition(".")
        if library == "precast":
            ours, theirs = part_of(module), part_of(inner or "__init__")
            if ours != theirs and HEIGHTS[theirs] >= HEIGHTS[ours]:
                upward.add((module, inner.rpartition(".")[0]))
    assert upward == EXCEPTIONS


def test_only_the_parts_for_a_library_import_it():
    """No part lists the builder or TVM."""
    everywhere = {"precast", "numpy", "ml_dtypes", *sys.stdlib_module_names}
    strays = [
        (module, name)
        for module, name in imports()
        if name.partition(".")[0] not in everywhere | LIBRARIES.get(part_of(module), set())
    ]
    assert strays == []


def test_spec_imports_only_itself_and_the_standard_library():
    spec = (PACKAGE / "_spec").resolve()
    for path in spec.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                names = [node.module]
            else:
                continue
            assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names, path
