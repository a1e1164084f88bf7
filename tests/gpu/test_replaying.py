from support.gpu import torch  # noqa: F401 (first, because it skips this module without a GPU)

# isort: split
from support.replay_cases import *  # noqa: F403
