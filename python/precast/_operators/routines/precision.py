"""The options of a routine that make it less exact, and whether a caller allows them."""

from __future__ import annotations

from typing import NamedTuple

from precast._spec.signature import Signature


class Precision(NamedTuple):
    """What the caller allows."""

    tf32: bool = False  # and 3xTF32, which is not IEEE either
    fast_math: bool = False

    def allows(self, signature: Signature) -> bool:
        allowed = {"float32": self.tf32, "fast_math": self.fast_math}
        return all(allowed.get(item.name) for item in signature.attributes if item.is_opt_in)


EXACT = Precision()


def inexact_options(signature: Signature) -> list[str]:
    """Their names in a catalog, such as `tf32` and `fast_math`."""
    return [
        attribute.value if attribute.name == "float32" else attribute.name
        for attribute in signature.attributes
        if attribute.is_opt_in
    ]
