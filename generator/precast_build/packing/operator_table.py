"""The table of operators, which has a line for each folder of `operators`."""

from precast_build.operators.attention import operator as attention
from precast_build.operators.chain import operator as chain
from precast_build.operators.cpu import operator as cpu
from precast_build.operators.custom import operator as custom
from precast_build.operators.decoder import operator as decoder
from precast_build.operators.dense import operator as dense
from precast_build.operators.formula import operator as formula
from precast_build.operators.gated import operator as gated
from precast_build.operators.interface import Operator
from precast_build.operators.matmul import operator as matmul
from precast_build.operators.moe import operator as moe
from precast_build.operators.products import operator as products

_IN_ORDER: list[Operator] = [
    *matmul.OPERATORS,  # The first also reads a table that lacks its `kind`, to say what is wrong.
    *moe.OPERATORS,
    *attention.OPERATORS,
    *decoder.OPERATORS,
    *gated.OPERATORS,
    *products.OPERATORS,
    *chain.OPERATORS,
    *formula.OPERATORS,
    *dense.OPERATORS,
    *cpu.OPERATORS,
    *custom.OPERATORS,
]
OPERATORS = {operator.name: operator for operator in _IN_ORDER}
