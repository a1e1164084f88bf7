"""How close the model's choice comes to the wheel's fastest variant, outside the catalog."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

from experts.cases import LOADS, Shape
from operands import WrongResultError
from precast import _driver
from precast._bench.moe.layer import RandomLayer
from precast._bench.moe.trial import Trial
from precast._operators.moe.flat import decision_at
from precast._operators.moe.function import Function
from precast._operators.moe.site import Offer
from precast._packs.pack import built_in_pack
from precast._spec.operator_table import Variant
from records import ExpertsCase, Outcome

FORMAT = "int4_g128_bfloat16"
LAYERS = {
    "olmoe": Shape(2048, 1024, 64, 8),  # OLMoE-1B-7B
    "qwen1.5": Shape(2048, 1408, 60, 4),  # Qwen1.5-MoE-A2.7B
    "deepseek_lite": Shape(2048, 1408, 64, 6),  # DeepSeek-V2-Lite
    "glm_air": Shape(4096, 1408, 128, 8),  # GLM-4.5-Air
}
TOKENS = sorted({load.tokens for load in LOADS})
# A variant that is this many times slower than the best at so many tokens is not tried with more.
HOPELESS_RATIO, MANY_TOKENS = 3, 256
ROUNDS = 5


def _race(trial: Trial, variants: dict[str, Variant]) -> dict[str, float]:
    if faults := [fault for variant in variants.values() if (fault := trial.fault(variant))]:
        raise WrongResultError(f"at {trial.sizes}: {faults}")
    timers = {name: trial.timer(variant) for name, variant in variants.items()}
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def measure() -> Iterator[Outcome]:
    """A time is the mean of a uniform routing's and a skewed one's, as in tuning."""
    device = _driver.device(0)
    rows = Offer(built_in_pack(), FORMAT).rows(device)
    if not rows:
        raise ValueError(f"the wheel has no experts of {FORMAT}: build the default or release one")
    for name, (hidden, inner, experts, top_k, _) in LAYERS.items():
        sizes = {"experts": experts, "top_k": top_k, "hidden": hidden, "inner": inner, "gated": 1}
        if rows[0].distance_to_catalog(sizes) < math.inf:
            raise ValueError(f"the wheel's catalog has the layer {name}: choose another one here")
        layer = RandomLayer(rows[0], device, sizes, Function(), cold=True)
        rivals = list(rows[0].row.variants)
        for tokens in TOKENS:
            trial = Trial(layer, tokens)
            once = [trial.timer(variant)() for variant in rivals]
            chosen = decision_at(rows[0], device, trial.sizes).variant
            finalists = {"precast": chosen, "precast_tuned": rivals[once.index(min(once))]}
            for peer, time in _race(trial, finalists).items():
                yield Outcome(ExpertsCase(peer, "w4a16", name, tokens, "both"), time)
            if tokens >= MANY_TOKENS:
                limit = HOPELESS_RATIO * min(once)
                rivals = [rival for rival, time in zip(rivals, once, strict=True) if time < limit]
