"""These tests need the environment that ci/test-vllm makes. Elsewhere they are not collected."""

import importlib.util

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    import support.vllm_process  # noqa: F401 (keeps vLLM off the network)
