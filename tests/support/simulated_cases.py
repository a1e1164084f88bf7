"""The cases of the decoder's small kernels, for a process whose fake driver simulates them."""

import ctypes
import os

from support.decoder_part_cases import *  # noqa: F403
from support.norm_cases import *  # noqa: F403
from support.sampling_cases import *  # noqa: F403

_kernels = ctypes.CDLL(os.environ["SIMULATED_KERNELS"])
ctypes.CDLL("libcuda.so.1").fake_imitate(_kernels.simulate)
