"""The plain SwiGLU, for `triton_kernels` to fuse. Its own is gpt-oss's."""

import triton
import triton.language as tl


@triton.jit(repr=lambda _: "_paired_swiglu")
def paired_swiglu(both, unused):  # noqa: ANN001, ANN201 (Triton would compile the annotations)
    gate, up = tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))
    return gate * up / (1 + tl.exp(-gate))
