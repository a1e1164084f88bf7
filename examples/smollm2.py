"""Quantises real layers of SmolLM2-135M-Instruct, and multiplies them by a real prompt's inputs.

    pip install torch transformers
    python examples/smollm2.py

To capture on one machine and multiply on another, use `--save FILE` and then `--load FILE`.
"""

from __future__ import annotations

import argparse
import functools
from itertools import product
from pathlib import Path

import torch

import precast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "A bridge is built from concrete parts that were cast in a factory, cured there, and brought "
    "to the site by truck. Explain in plain words why this is faster than pouring the concrete in "
    "place, and name two things that the engineers must decide long before the first truck leaves."
)
BLOCKS = ("layers.0.", "layers.15.")
BATCHES = (1, 16, 64)  # the last tokens of the prompt
LIMITS = {torch.float16: 1e-3, torch.bfloat16: 5e-3}

Layers = dict[str, tuple[torch.Tensor, torch.Tensor]]  # a weight, and its input


def capture() -> Layers:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, layers = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), {}

    def keep(name: str, module: torch.nn.Linear, inputs: tuple[torch.Tensor]) -> None:
        layers[name] = module.weight.detach().bfloat16(), inputs[0][0].clone()

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and any(block in name for block in BLOCKS):
            module.register_forward_pre_hook(functools.partial(keep, name))
    tokens = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        [{"role": "user", "content": PROMPT}], return_tensors="pt", return_dict=True
    )
    with torch.no_grad():
        model(**tokens)
    return layers


def multiply(layers: Layers, device: str) -> bool:
    print(f"{'layer':34} {'N x K':11} weight activation  worst error  kernels")
    passed = True
    for name, dtype, activation in product(layers, ("int4", "uint4"), LIMITS):
        values, inputs = layers[name]
        weight = precast.quantize(values, dtype, group_size=128)
        ready = precast.prepare(weight, device=device, activation=activation)
        dequantized, errors = torch.from_numpy(weight.dequantize()), []
        for m in BATCHES:
            x = inputs[-m:].to(activation)
            y, exact = precast.matmul(x.to(device), ready).cpu(), x.float() @ dequantized.T
            errors.append(((y.float() - exact).norm() / exact.norm()).item())
        passed &= all(error < LIMITS[activation] for error in errors)
        origins = ", ".join(sorted({precast.explain(ready, m).origin for m in BATCHES}))
        shape = "{} x {}".format(*weight.shape)
        print(
            f"{name:34} {shape:11} {dtype:6} {ready.activation:11} {max(errors):<12.1e} {origins}"
        )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="or cpu")
    parser.add_argument("--save", type=Path, help="only capture, into this file")
    parser.add_argument("--load", type=Path, help="use what --save captured")
    arguments = parser.parse_args()
    layers = torch.load(arguments.load) if arguments.load else capture()
    if arguments.save:
        torch.save(layers, arguments.save)
    elif not multiply(layers, arguments.device):
        raise SystemExit("an error is above its limit")


if __name__ == "__main__":
    main()
