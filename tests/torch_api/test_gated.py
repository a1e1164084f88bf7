from support.torch_gated_cases import *  # noqa: F403
