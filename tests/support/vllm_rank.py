"""One rank: `python -m support.vllm_rank RANK WORLD FOLDER` runs the jobs in FOLDER/jobs.pt."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from precast import load_checkpoint
from support import vllm_process


def layers(world, folder, x):
    """The result of a column-parallel and a row-parallel layer, after their collectives."""
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

    tensors = load_file(folder / "model.safetensors")
    (name,) = {key.rpartition(".")[0] for key in tensors}
    n, k = load_checkpoint(folder)[name].shape
    options = {"bias": f"{name}.bias" in tensors, "params_dtype": x.dtype, "prefix": name}
    options["quant_config"] = vllm_process.quantization_config(folder)
    results = []
    for layer in (
        ColumnParallelLinear(k, n, gather_output=True, **options),
        RowParallelLinear(k, n, input_is_parallel=False, **options),
    ):
        vllm_process.load_layer(layer, name, tensors)
        results.append((type(layer.quant_method).__name__, layer(x)[0]))
    return results


def decoder(world, folder, tokens):
    config = vllm_process.engine_config(folder, world=world)
    return vllm_process.logits(vllm_process.load_model(config), config, tokens)


def experts(world, folder, inputs):
    """The layer's method, its number of experts on this rank, and its result after the sum."""
    call, parallel = inputs
    dtype = str(call[0].dtype).removeprefix("torch.")
    config = vllm_process.engine_config(folder, dtype, world, parallel=parallel)
    runner = vllm_process.experts_in(vllm_process.load_model(config))
    layer, y = runner.routed_experts, vllm_process.run_experts(runner, config, *call)
    return type(layer.quant_method).__name__, layer.local_num_experts, y


if __name__ == "__main__":
    rank, world, meeting = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    jobs = torch.load(meeting / "jobs.pt")
    with vllm_process.as_rank(rank, world, meeting):
        results = {
            key: globals()[job](world, Path(folder), inputs)
            for key, (job, folder, inputs) in jobs.items()
        }
    torch.save(results, meeting / f"{rank}.pt")
