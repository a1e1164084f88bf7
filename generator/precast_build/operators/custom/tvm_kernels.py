"""A catalog's `function` and `template`: the two kinds of kernel that are written with TVM."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace

from precast_build.core.errors import BuildError
from precast_build.operators.case import Case
from precast_build.operators.custom import files, tvm
from precast_build.operators.custom.declaration import Declaration
from precast_build.operators.custom.kernel import Kernel, Setting, restricted
from precast_build.operators.variant import Variant
from precast_build.targets.cpu.architectures import InstructionSet
from precast_build.targets.cuda.architectures import Architecture


@dataclass(frozen=True)
class _TvmKernel(Kernel):
    definition: tvm.Definition
    settings: tuple[Setting, ...]

    @property
    def code(self) -> list[str]:
        texts = [self.definition.text, *(text for _, text in self.definition.modules)]
        return [self.definition.function, *(files.without_comments(text, "#") for text in texts)]


class UnscheduledKernel(_TvmKernel):
    """It has no knobs, and so one setting."""

    def variants(self, case: Case, architecture: Architecture) -> list[Variant]:
        return self._restricted(tvm.variants(self.definition, case, architecture))

    def general(self, architecture: Architecture) -> list[Variant]:
        return self._restricted(tvm.general(self.definition, architecture))

    def plain(self) -> Variant:
        (variant,) = self._restricted([tvm.plain(self.definition)])
        return variant

    @property
    def runs_on_cpu(self) -> bool:
        return not any("float8" in item.dtype for item in self.definition.signature.operands)

    def for_cpu(self, instructions: InstructionSet) -> list[Variant]:
        return self._restricted(tvm.for_cpu(self.definition, instructions))

    def _restricted(self, variants: Sequence[Variant]) -> list[Variant]:
        (setting,) = self.settings
        return [restricted(variant, setting) for variant in variants]


class ScheduledKernel(_TvmKernel):
    def variants(self, case: Case, architecture: Architecture) -> list[Variant]:
        found = []
        for rank, setting in enumerate(self.settings):
            knobs = tuple((name, (value,)) for name, value in setting.knobs)
            own = replace(self.definition, knobs=knobs, scratch=setting.scratch, is_scheduled=True)
            (variant,) = tvm.variants(own, case, architecture)
            found.append(replace(restricted(variant, setting), cost=str(rank)))
        return found


def read_definition(
    value: object, key: str, declared: Declaration, folder: files.Folder, fast_math: bool
) -> tvm.Definition:
    for name, table in declared.operand_tables.items():
        for word in ("optional", "strided", "most_elements"):
            if table.get(word):
                raise BuildError(
                    f"{declared.key}.operands.{name}.{word}: only a kernel in `cuda` can have "
                    "such an operand; remove it"
                )
    function = folder.function(value, key)
    if not _may_define(function.module, function.name):
        statements = function.module.body
        others = ", ".join(item.name for item in statements if isinstance(item, ast.FunctionDef))
        raise BuildError(
            f"{key}: {function.file.path} does not define `{function.name}`. "
            f"Its functions: {others or 'none'}"
        )
    return tvm.Definition(
        path=str(function.file.path),
        text=function.file.text,
        function=function.name,
        signature=declared.signature,
        modules=tuple(folder.modules_of(function.file)),
        fast_math=fast_math,
    )


def check_unscheduled(declared: Declaration) -> None:
    """A schedule may read an input after it has written a part of an output."""
    for operand in declared.signature.operands:
        if operand.may_be:
            raise BuildError(
                f"{declared.key}.operands.{operand.name}.may_be: a `function` cannot share an "
                'input\'s array with an output; to work in place, give it role = "updated"'
            )


def _may_define(module: ast.Module, name: str) -> bool:
    for node in ast.walk(module):
        match node:
            case ast.FunctionDef(bound) | ast.ClassDef(bound) | ast.Name(bound, ast.Store()):
                if bound == name:
                    return True
            case ast.alias(imported, renamed) if (renamed or imported) in (name, "*"):
                return True
    return False
