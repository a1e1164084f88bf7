"""Which GPUs run which machine code. A capability is 10 * major + minor."""

JETSONS = (87, 101, 110)  # They run no code but their own. The CUDA target lists them too.


def runs_on(code: int, is_exact: bool, gpu: int) -> bool:
    """Whether code for one capability runs on a GPU of another. Code for sm_90a is exact."""
    if is_exact or gpu in JETSONS:
        return gpu == code
    return gpu // 10 == code // 10 and gpu >= code
