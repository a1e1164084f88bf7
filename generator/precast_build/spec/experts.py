"""What the builder and the runtime must agree on about a mixture-of-experts layer."""

KIND = "moe"
# The values of its scalar `function`. operators/moe/templates/activation.cuh has them too.
FUNCTION_CODES = {
    "silu": 1,
    "gelu": 2,
    "gelu_tanh": 3,
    "relu2": 4,
    "relu": 5,
    "swiglustep": 6,
    "situ": 7,
}
MATRIX_ALIGNMENT = 256  # in bytes, of each expert's prepared matrices within a stack
MOST_EXPERTS = 4096  # on one GPU, since the sort counts them in shared memory
