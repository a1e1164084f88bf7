"""Rewrites a model's graph before vLLM cuts it into pieces around attention.

vLLM's own passes run on those pieces, so none of them can move work into attention.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Node
from vllm.compilation.backends import VllmBackend
from vllm.logger import init_logger
from vllm.utils.torch_utils import _resolve_layer_name

from precast.integrations.vllm._attention.naming import register_backend
from precast.integrations.vllm._graph.nodes import PRODUCT, arguments_of, name_of
from precast.integrations.vllm._graph.norms import NORMS, replace_norm
from precast.integrations.vllm._graph.operators import ATTENTION
from precast.integrations.vllm._graph.products import launch_early, replace_gate
from precast.integrations.vllm._graph.rotation import rotate_in_attention

_THEIR_ATTENTION = "vllm::unified_attention_with_output"

_log = init_logger("vllm.precast")


@functools.cache
def rewrite_compiled_models() -> None:
    VllmBackend.__call__ = _with_rewriting(VllmBackend.__call__)


def _with_rewriting(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile_graph)
    def call(backend: Any, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        if backend.vllm_config.attention_config.backend is not register_backend():
            return compile_graph(backend, module, example_inputs)
        _rewrite(module, example_inputs, backend.compilation_config.static_forward_context)
        config = backend.compilation_config
        cuts = config.splitting_ops
        if _THEIR_ATTENTION in cuts:
            config.splitting_ops = [*cuts, ATTENTION.name()]
        try:
            return compile_graph(backend, module, example_inputs)
        finally:  # The list is part of the keys under which vLLM seeks its other cached graphs.
            config.splitting_ops = cuts

    return call


def _rewrite(module: GraphModule, example_inputs: Sequence[Any], layers: dict[str, Any]) -> None:
    inputs = dict(zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True))

    def takes_rotation(attention: Node) -> bool:
        name = arguments_of(attention)["layer_name"]
        layer = layers[_resolve_layer_name(inputs.get(name, name))]
        return hasattr(layer.impl, "appends_for") and layer.impl.appends_for(layer)

    counts: Counter[str] = Counter()
    for node in list(module.graph.nodes):
        name = "" if node._erased else name_of(node)
        if name == _THEIR_ATTENTION:
            counts["rotations"] += takes_rotation(node) and rotate_in_attention(node)
        elif name in NORMS:
            counts["norms"] += replace_norm(node)
        elif name == "mul":
            counts["gates"] += replace_gate(node)
        elif name == PRODUCT:
            launch_early(node)
    module.recompile()
    _log.info(
        "Precast's kernels run %d rotations, %d norms and %d gated activations of this graph",
        *(counts[kind] for kind in ("rotations", "norms", "gates")),
    )
