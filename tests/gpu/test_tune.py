"""`precast tune` on the wheel's own pack, and the calls that follow it."""

import json

import numpy as np
import pytest

import precast
from precast import _driver
from precast._cli import main
from precast._operators.matmul import preparation
from precast._operators.moe.site import Offer
from precast._packs.pack import Pack
from support.gpu import assert_product, bits_that_differ, random_weight, random_x

FORMAT, BATCHES = "int4_g128_bfloat16", (1, 40, 300)
HIDDEN, INNER, EXPERTS, TOP_K = 1024, 384, 8, 2
MODEL = {
    "model_type": "mixtral",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
}


def test_tuned_choices_are_measured_and_right(monkeypatch, tmp_path):
    def start_anew():
        """A pack reads its results once."""
        pack = Pack()
        monkeypatch.setattr(preparation, "built_in_pack", lambda: pack)
        return pack

    monkeypatch.setenv("PRECAST_TUNING_DIR", str(tmp_path / "tuning"))
    if FORMAT not in start_anew().description["formats"]:
        pytest.skip(f"the wheel lacks {FORMAT}")
    weight, x = random_weight(3 * HIDDEN, HIDDEN), random_x(max(BATCHES), HIDDEN)
    untuned = precast.matmul(x, precast.prepare(weight, batch_invariant=True))
    first_choice = precast.explain(precast.prepare(weight), 1)

    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    assert main(["tune", str(tmp_path), "--format", FORMAT, "--m", *map(str, BATCHES)]) == 0
    pack = start_anew()
    ready, invariant = precast.prepare(weight), precast.prepare(weight, batch_invariant=True)
    for m in BATCHES:
        assert precast.explain(ready, m).origin == "measured"
        assert_product(precast.matmul(x[:m], ready), x[:m], weight)
        assert int(bits_that_differ(precast.matmul(x[:m], invariant), untuned[:m])) == 0
    if Offer(pack, FORMAT).rows(_driver.device(0)):
        shapes = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
        experts = precast.prepare_experts(*(precast.quantize(np.ones(s), "int4") for s in shapes))
        assert {precast.explain(experts, m, TOP_K).origin for m in BATCHES} == {"measured"}

    assert main(["tune", "--clear"]) == 0
    start_anew()
    assert precast.explain(precast.prepare(weight), 1) == first_choice
