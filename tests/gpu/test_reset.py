"""A reset of the device, after which a C engine makes its plans again."""

import subprocess
import sys

PROGRAM = """
import ctypes
from precast import _driver
from precast._bench.matmul.trial import Trial
from precast._packs.pack import built_in_pack

pack, kept = built_in_pack(), []
for _ in range(3):
    device = _driver.device.__wrapped__(0)
    trial = Trial(pack, pack.kind("int4_g128_bfloat16", 256, 512), device, 4, cold=False)
    print(trial.fault(trial.plan, 4), flush=True)
    kept.append(trial)  # Its memory goes with the reset, and must not be freed later.
    _driver.stream_of.cache_clear()
    assert ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxReset_v2(0) == 0
"""


def test_new_plans_work_after_a_reset():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (result.stderr, result.stdout) == ("", "None\n" * 3)
