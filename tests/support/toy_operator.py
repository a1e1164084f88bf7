"""An operator that the builder does not have, with only what every operator must give."""

import json
from dataclasses import dataclass

from precast_build.core.toml_values import unique
from precast_build.operators.case import Case
from precast_build.operators.interface import Operator, Request, Search, Table
from precast_build.operators.variant import Variant
from precast_build.spec.signature import OUTPUT, Attribute, Operand, Signature, Size
from support.toy_source import Toy


class Scale(Operator):
    name = "scale"
    group = "routines"

    def read_table(self, written, key):
        return Scaling(written["factor"], tuple(written["m"]))

    def request_for(self, record):
        return Scaling(json.loads(record.attributes)["factor"], (json.loads(record.case)["m"],))


@dataclass(frozen=True)
class Scaling(Table, Request):
    factor: float
    m: tuple[int, ...]

    operator = Scale.name

    @property
    def attributes(self):
        return {"factor": self.factor}

    @property
    def cases(self):
        return [Case.of({"m": m}) for m in self.m]

    def signature(self):
        operands = Operand("x", "float32", ("m",)), Operand("y", "float32", ("m",), OUTPUT)
        factor, size = Attribute("factor", str(self.factor)), Size("m", varies=True)
        return Signature(self.operator, self.operator, (factor,), (size,), (), operands)

    def requests(self):
        return [self]

    def written(self):
        return {"kind": self.operator, "factor": self.factor, "m": self.m}

    def pooled(self, others):
        return Scaling(self.factor, unique(m for item in (self, *others) for m in item.m))

    def search(self, architecture, failures):
        return _Search(self, architecture, failures)


class _Search(Search):
    def offered(self, case):
        """The cheapest cannot be compiled, and the next fits only an even `m`."""
        rows = (("broken", "0", "1"), ("pairs", "m 2 %", "2"), ("single", "0", "3"))
        return [
            Variant(name, "toy", unfit, cost, (Toy(name),), constants=(("split", 1),))
            for name, unfit, cost in rows
        ]
