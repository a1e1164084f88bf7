"""Users' operators that are written with TVM. Only a program's `emit` imports TVM."""

from precast_build.operators.custom.tvm.definition import Definition, DefinitionError
from precast_build.operators.custom.tvm.variants import for_cpu, general, plain, variants

__all__ = ["Definition", "DefinitionError", "for_cpu", "general", "plain", "variants"]
