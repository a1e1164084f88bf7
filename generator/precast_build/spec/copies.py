"""What the kernel that copies dense weights is told. It is in products/copying.cuh."""

from typing import NamedTuple

from .signature import Scalar, Signature

TYPE_CODES = {"float16": 0, "bfloat16": 1, "float32": 2}
BLOCK_ROWS, BLOCK_COLUMNS = 16, 512  # the part of a weight that one block of threads copies


class Sources(NamedTuple):
    """The addresses of a layer's tensors and of its batch norm's. An absent one is 0."""

    weight: int
    bias: int
    mean: int
    variance: int
    scale: int
    shift: int


class Copy(NamedTuple):
    """How the sources are read and the copy is written.

    A weight is `[rows, height, width, channels]`, and a matrix has a height and a width of 1.
    Strides count elements, and offsets count bytes from the start of the workspace.
    """

    weight_type: int
    bias_type: int
    mean_type: int
    variance_type: int
    scale_type: int
    shift_type: int
    target_type: int
    rows: int
    columns: int  # height * width * padded_channels, or 0 to copy only the bias
    width: int
    channels: int
    padded_channels: int
    row_stride: int
    height_stride: int
    width_stride: int
    channel_stride: int
    eps_bits: int  # of a float32
    is_tiled: int  # 1 for the dense templates' layout, whose bias has the target's type
    weight_offset: int
    bias_offset: int
    first_block: int

    @property
    def blocks(self) -> int:
        return -(-self.rows // BLOCK_ROWS) * max(-(-self.columns // BLOCK_COLUMNS), 1)


JOB_FIELDS = (*Sources._fields, *Copy._fields)  # each is an int64


def _signature(name: str, *scalars: str) -> Signature:
    return Signature(name, "copy", (), (), tuple(Scalar(item, "int64") for item in scalars), ())


# The two kernels as operators. A runtime uses only those that have these very signatures, so
# rename them after any other change to this module.
ONE = _signature("_copy_one", *JOB_FIELDS, "workspace", "blocks")
MANY = _signature("_copy_many", "jobs", "owners", "workspace", "blocks")


def is_dear(copy_nanoseconds: int, product_nanoseconds: int) -> bool:
    """Whether a copy adds half to its product's time or more, by the modelled times of both.

    Only then can a kernel that needs no copy be expected to win, given the models' errors.
    """
    return 2 * copy_nanoseconds >= product_nanoseconds
