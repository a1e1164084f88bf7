"""BitBLAS's interface on Precast's kernels: `from precast import bitblas`. It needs torch."""

import logging

import torch

from precast._spec.errors import InputError
from precast.bitblas import quantization
from precast.bitblas._attention import FlashAtten, FlashAttenConfig
from precast.bitblas._config import MatmulConfig
from precast.bitblas._linear import Linear
from precast.bitblas._matmul import Matmul
from precast.bitblas._split import MatmulConfigWithSplitK, MatmulWithSplitK

__all__ = [
    "FlashAtten",
    "FlashAttenConfig",
    "Linear",
    "Matmul",
    "MatmulConfig",
    "MatmulConfigWithSplitK",
    "MatmulWithSplitK",
    "auto_detect_nvidia_target",
    "quantization",
    "set_log_level",
]
__version__ = "0.1.0"  # of the BitBLAS whose interface this is


def auto_detect_nvidia_target() -> str:
    """The current GPU, spelled as a target. `Matmul` accepts any target, and needs none."""
    if not torch.cuda.is_available():
        return "cuda"
    major, minor = torch.cuda.get_device_capability()
    return f"cuda -arch=sm_{major}{minor}"


def set_log_level(level: int | str) -> None:
    """Set the level of this package's logger, which at "debug" reports work on the host."""
    try:
        logging.getLogger(__name__).setLevel(level.upper() if isinstance(level, str) else level)
    except (TypeError, ValueError) as error:
        raise InputError(f"level is {level!r}: use one of logging's, such as 'debug'") from error
