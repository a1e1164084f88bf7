"""The one reader of a model's quantisation settings, for the loaders and for the catalog."""

from .finding import CONFIG, SIDE_FILES, choose_settings, find_settings
from .keys import KV_CACHE
from .method import Inputs, Method, Weights
from .methods import method_of
from .values import Settings, read_json

__all__ = [
    "CONFIG",
    "KV_CACHE",
    "SIDE_FILES",
    "Inputs",
    "Method",
    "Settings",
    "Weights",
    "choose_settings",
    "find_settings",
    "method_of",
    "read_json",
]
