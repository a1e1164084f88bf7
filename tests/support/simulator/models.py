"""Runs a lowered model's list of calls for a GPU, on the CPU.

Formulas and attention run their own CUDA source in the simulator. Routines take their reference.
"""

import numpy as np
import torch

from precast import InputError
from precast._operators.routines.reference import reference
from precast_build.packing.catalog import load_catalog
from precast_build.spec import model_graph
from precast_build.spec.expression import evaluate
from precast_build.spec.routines import KINDS
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support.simulator.dlight import Simulator


class SimulatedModel:
    def __init__(self, folder):
        self._graph = model_graph.read_graph((folder / model_graph.GRAPH_FILE).read_bytes())
        self._constants = bytearray((folder / model_graph.CONSTANTS_FILE).read_bytes())
        self._requests = load_catalog(folder / model_graph.CATALOG_FILE).requests
        self._variants = {
            request: request.variants(ARCHITECTURES["sm_90a"])[0]
            for request in self._requests
            if request.operator not in KINDS
        }
        self._modules = {key: item.programs[0].emit() for key, item in self._variants.items()}
        self._simulator = Simulator(list(self._modules.values()), folder)

    def __call__(self, *inputs):
        graph = self._graph
        pairs = list(zip(graph.inputs, inputs, strict=True))
        sizes = {name: n for port, x in pairs for name, n in zip(port.shape, x.shape, strict=True)}
        memory = {name: self._new(buffer, sizes) for name, buffer in graph.buffers.items()}
        memory |= {port.buffer: x.flatten() for port, x in pairs}
        for call in graph.calls:
            self._run(call, memory, sizes)
        return {
            port.name: memory[port.buffer].view([evaluate(axis, sizes) for axis in port.shape])
            for port in graph.outputs
        }

    def _new(self, buffer, sizes):
        dtype, count = getattr(torch, buffer.dtype), evaluate(buffer.count, sizes)
        if buffer.start is None:
            return torch.empty(count, dtype=dtype)
        data = self._constants[buffer.start : buffer.start + count * dtype.itemsize]
        return torch.frombuffer(data, dtype=dtype)

    def _request_for(self, call):
        for request in self._requests:
            signature = request.signature()
            attributes = {item.name: item.value for item in signature.attributes}
            if signature.name == call.operator and call.attributes.items() <= attributes.items():
                return request
        raise LookupError(call.operator)

    def _run(self, call, memory, dimensions):
        request = self._request_for(call)
        signature = request.signature()
        values = {
            name: value if isinstance(value, float) else evaluate(value, dimensions)
            for name, value in {**call.sizes, **call.scalars}.items()
        }
        arrays, given = {}, [item for item in signature.operands if item.name in call.operands]
        for operand in given:
            view = call.operands[operand.name]
            arrays[operand.name] = memory[view.buffer][evaluate(view.offset, dimensions) :]
            assert arrays[operand.name].dtype == getattr(torch, operand.dtype)
            assert arrays[operand.name].storage_offset() % 8 == 0 or operand.name == "mask"
            for axis, stride in enumerate(view.strides):
                values[f"{operand.name}.stride.{axis}"] = evaluate(stride, dimensions)
        if request.operator in KINDS:
            shapes = {item.name: item.shape_at(values) for item in given}
            operands = {n: arrays[n][: np.prod(shape)].view(shape) for n, shape in shapes.items()}
            y, operand = operands.pop("y"), operands.pop("residual", operands.pop("gate", None))
            case = signature.case_of(signature.in_order(values))
            y.copy_(reference(request.identity.to_json(), case, operand=operand, **operands))
            return
        values = {f"mask.stride.{axis}": 0 for axis in range(4)} | {"stops": 0} | values
        raw = {"mask": None} | {name: x.view(torch.uint8).numpy() for name, x in arrays.items()}
        raw["y"][:] = 0xFF
        raw["y"][:] = self._simulator.run_on(self._modules[request], values, raw)["y"]
        if call.failure and raw["y"].any():
            raise InputError(f"node {call.nodes[-1]}: {call.failure}")
