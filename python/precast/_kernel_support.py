"""Which portable weights the GPU kernels can run."""

from dataclasses import fields

from precast._errors import UnsupportedError
from precast._parts import Parts

KERNEL_TYPES = ("int4", "uint4")
KERNEL_GROUP_SIZES = (None, 128, 64, 32)  # from the widest

# What the kernels are told. Any other part must be absent, so a new one is refused by default.
_PASSED_TO_KERNELS = {"packed", "scales", "zeros", "dtype", "k", "group_size", "group_offset"}
_FEATURE_NAMES = {
    "float_zeros": "float zero points",
    "offsets": "offsets (q * s - z)",
    "group_index": "a group index (act-order)",
    "table": "a value table",
    "global_scale": "a global scale",
    "block_rows": "2-D block scales",
    "row_offset": "a cut inside a scale block",
}


def require_matrix(parts: Parts) -> tuple[int, int]:
    """(N, K) of a weight that is not a stack."""
    if len(parts.shape) != 2:
        raise UnsupportedError(
            f"the weight is a stack of experts {list(parts.shape)}, and there is no grouped "
            'matmul: prepare each weight[e], on a GPU or with device="cpu"'
        )
    return parts.shape[0], parts.k


def require_kernel(parts: Parts) -> None:
    """Raise unless the kernels compute exactly this weight."""
    require_matrix(parts)
    missing = []
    if parts.dtype not in KERNEL_TYPES:
        missing.append(f"the type {parts.dtype}")
    if parts.group_size not in KERNEL_GROUP_SIZES:
        missing.append(f"groups of {parts.group_size}")
    for field in fields(parts):
        value = getattr(parts, field.name)
        is_absent = value is None or (isinstance(value, int) and value == field.default)
        if field.name not in _PASSED_TO_KERNELS and not is_absent:
            missing.append(_FEATURE_NAMES.get(field.name, field.name))
    if not missing and parts.code_type.has_zeros and parts.zeros is None:
        missing.append(f"{parts.dtype} without zero points")
    if missing:
        raise UnsupportedError(
            f"there is no GPU kernel for {' and '.join(missing)}. The kernels run int4, and uint4 "
            "with integer zero points, in groups of 32, 64 or 128 or per channel: "
            'prepare this weight with device="cpu" to run the NumPy reference'
        )
