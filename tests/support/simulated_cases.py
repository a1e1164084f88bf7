"""The cases of the decoder's small kernels, for a process whose fake driver simulates them."""

import ctypes
import os
from types import SimpleNamespace

from precast import _driver
from precast._bench.decoder.checker import DecoderChecker
from precast._packs.pack import built_in_pack
from support.decoder_part_cases import *  # noqa: F403
from support.norm_cases import *  # noqa: F403
from support.sampling_cases import *  # noqa: F403

_kernels = ctypes.CDLL(os.environ["SIMULATED_KERNELS"])
ctypes.CDLL("libcuda.so.1").fake_imitate(_kernels.simulate)


def test_precast_check_passes_them():
    checker, faults = DecoderChecker(built_in_pack(), _driver.device(0)), []
    channel = SimpleNamespace(announce=id, report=lambda work, fault: faults.append(fault))
    for _, subject in checker.subjects(()):
        checker.check(subject, (), channel)
    assert set(faults) == {None}
