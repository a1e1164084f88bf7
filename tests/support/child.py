"""The far end of `machine.Process`: it runs the functions below as a user's program would.

Requests and answers are pickles, so an error reaches the test as its own kind.
"""

import ctypes
import functools
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

import precast
from precast import _driver
from precast._operators.matmul import preparation
from precast._operators.routines import binding, finding
from precast._operators.routines.operands import key_of
from precast._packs.pack import Pack
from support import fake_cupy, resident_bytes

_weights = {}


@dataclass(frozen=True)
class Weight:
    address: int
    nbytes: int
    device: str


def use_pack(path):
    """From now on, `prepare` takes this file for the wheel's pack."""
    pack = Pack(path)
    preparation.built_in_pack = lambda: pack


def prepare(n, k, format="int4_g128_bfloat16", device="cuda:0", shard=None, **options):
    kind = preparation.built_in_pack().kind(format, n, k)
    weight = precast.quantize(np.ones((n, k), np.float32), kind.dtype, kind.group_size)
    weight = weight.shard(*shard) if shard else weight
    options["activation_group_size"] = kind.activation_group_size
    return prepare_weight(weight, kind.activation, device, **options)


def prepare_weight(weight, activation="bfloat16", device="cuda:0", **options):
    ready = precast.prepare(weight, device, activation, **options)
    _weights[handle := Weight(ready._address, ready.nbytes, ready.device)] = ready
    return handle


def keep_memory():
    """From now on nothing is freed, so that `read` can see what `prepare` uploaded."""
    preparation._driver._free = lambda *arguments: None


def read(address, shape, dtype):
    """The fake driver's GPU memory is this process's own."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(ctypes.string_at(address, size), dtype).reshape(shape)


def forget(weight):
    del _weights[weight]


def matmul(x, weight, bias=None, out=None, stream=0, **options):
    fake_cupy.stream.ptr = stream
    return precast.matmul(x, _weights[weight], bias, out, **options)


def matmul_with_torch(shape, device, weight):
    import torch

    return matmul(torch.zeros(shape, dtype=torch.bfloat16, device=device), weight)


def matmul_in_threads(xs, weight):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda x: matmul(x, weight), xs))


@contextmanager
def current_gpu(ordinal):
    """Makes a GPU current, as an array library would."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    try:
        yield
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))


def matmul_from(current, x, weight):
    """With another GPU current. Also gives the one that is current afterwards."""
    with current_gpu(current):
        return matmul(x, weight), _driver.current_ordinal()


def growth_over_calls(count, weight, n, k):
    """Host and GPU bytes. No two calls share an address, and some need a workspace."""
    ready, x, out = _weights[weight], fake_cupy.MovingMatrix(k), fake_cupy.MovingMatrix(n)

    def call(indices):
        for index in indices:
            m = index % 4099 + 1
            x.move(2**40 + 16 * index + 2 * (index % 16 == 0), m)
            precast.matmul(x, ready, out=out.move(2**44 + 16 * index, m))
            fake_cupy.allocated.clear()

    def used():
        return np.array([resident_bytes(), ctypes.CDLL("libcuda.so.1").fake_allocated_bytes()])

    call(range(10_000))
    before = used()
    call(range(10_000, 10_000 + count))
    return used() - before


def allocated():
    return fake_cupy.allocated


def explain(weight, *sizes):
    return precast.explain(_weights[weight], *sizes)


def prepare_experts(gate_up, down, device="cuda:0", **options):
    """The handle has the address of the first product's stack."""
    ready = precast.prepare_experts(gate_up, down, device, **options)
    _weights[handle := Weight(ready._buffers["gate_up"].address, ready.nbytes, ready.device)] = (
        ready
    )
    return handle


def moe(x, experts, *arguments, stream=0, **options):
    """`allocated` then gives only this call's arrays."""
    fake_cupy.stream.ptr = stream
    fake_cupy.allocated.clear()
    return precast.moe(x, _weights[experts], *arguments, **options)


def call(name, /, *arguments, stream=0, **keywords):
    """One of the public functions. `allocated` then gives only this call's arrays."""
    fake_cupy.stream.ptr = stream
    fake_cupy.allocated.clear()
    return getattr(precast, name)(*arguments, **keywords)


def description(pack=None):
    return Pack(pack).description


def choices(pack, n, k, batches, format="int4_g128_bfloat16", device=0):
    """What `explain` would say of a pack file. It needs no weight, so any size is quick."""
    pack = Pack(pack)
    plan = pack.plan(pack.kind(format, n, k), device)
    return [
        precast.Choice(**{key: value or None for key, value in facts.items()})
        for facts in (plan.explain(m) | {"pack": pack.name} for m in batches)
    ]


def estimates(n, k, m, format="int4_g128_bfloat16"):
    pack = Pack(None)
    return pack.plan(pack.kind(format, n, k), 0).estimates(m)


def pin(schedule, n, k, format="int4_g128_bfloat16"):
    pack = Pack(None)
    pack.plan(pack.kind(format, n, k), 0, schedule)


_open_pack = functools.cache(Pack)


def _choose(pack, identity, case, device=0, **options):
    packs, device = [_open_pack(pack)], _driver.device(device)
    return binding.choose_among(packs, key_of(identity), case, device, **options)


def routine_choice(*problem, **options):
    """The variant's name and where the choice came from, or None."""
    bound = _choose(*problem, **options)
    return bound and (bound.decision.variant.name, bound.decision.origin)


def routine_server(identity, case):
    """The name of the pack that would run it, or None."""
    packs = preparation.packs_in_use()
    bound = binding.choose_among(packs, key_of(identity), case, _driver.device(0))
    return bound and bound.binding.operator.pack.name


def run_routine(*problem, device=0, stream=0, scratch=0, **operands):
    """Each operand is an address or an array. Gives the bytes of scratch that the variant needs."""
    bound = _choose(*problem, device)
    values = [operands.get(name) for name in bound.names]
    values = [v.__dlpack__() if isinstance(v, fake_cupy.ndarray) else v for v in values]
    bound.binding.run(values, scratch, bound.decision.workspace_bytes, stream)
    return bound.decision.workspace_bytes


def run_every_variant(pack, **addresses):
    """Runs each routine's variants on its catalog's first case. Gives the names of those run."""
    device, names = _driver.device(0), []
    for routine in finding.routines_for(_open_pack(pack), device):
        case = routine.signature.case_of(routine.row.cases[0])
        for number, variant in enumerate(routine.row.variants):
            if routine.fits(variant, routine.signature.sizes_of(case)):
                bound = binding.bind(routine, case, device, pinned=number)
                values = [addresses.get(name) for name in bound.names]
                bound.binding.run(values, addresses["scratch"], bound.decision.workspace_bytes, 0)
                names.append(variant.name)
    return names


def copy_weights(pack, sources, copy, table, workspace, stream):
    """Launches one job, and then a table of two such."""
    copier = binding.copier_for(_open_pack(pack), _driver.device(0))
    copier.copy_one(sources, copy, workspace, stream)
    copier.copy_many(table, 2, 2 * copy.blocks, workspace, stream)


def lay_out_for_routine(*problem, weight, target):
    """Gives the offset of the bias in the copy."""
    layout = _choose(*problem).layout
    layout.prepare(weight, target, 0)
    return layout.bias_offset


def capture_routine(*problem, **addresses):
    """Gives the microseconds of the graph."""
    launch = functools.partial(run_routine, *problem, **addresses)
    return _driver.stream_of(_driver.device(0)).capture(launch).microseconds()


def run_routine_in_threads(*problem, calls):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: run_routine(*problem, **call), calls))


def call_operator(name, settings, /, *arguments, stream=0, **keywords):
    fake_cupy.stream.ptr = stream
    return precast.operator(name, **settings)(*arguments, **keywords)


def explain_operator(name, settings, /, *arguments, **keywords):
    return precast.operator(name, **settings).explain(*arguments, **keywords)


def call_operator_in_threads(name, settings, calls):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda arguments: precast.operator(name, **settings)(*arguments), calls))


_load_model = functools.cache(precast.load_model)


def call_model(path, *inputs, stream=0):
    """`allocated` then gives only this call's arrays."""
    fake_cupy.stream.ptr = stream
    fake_cupy.allocated.clear()
    return _load_model(path)(*inputs)


def model_weight_bytes(path):
    return _load_model(path).weight_bytes


def first_call(n, k):
    return matmul(fake_cupy.ndarray(2**40, (1, k)), prepare(n, k))


def in_fork(name, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(globals()[name], *arguments).result()


def serve():
    sys.modules["cupy"] = fake_cupy
    while sys.stdin.buffer.peek():
        name, arguments, keywords = pickle.load(sys.stdin.buffer)
        try:
            answer = globals()[name](*arguments, **keywords)
        except Exception as error:
            answer = error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
