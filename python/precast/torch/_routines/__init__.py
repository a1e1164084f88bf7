"""Routines on torch's tensors: the kernels of the installed packs, and what they must compute."""

from precast._routines.operands import result_shape
from precast.torch._routines.calls import Call, Routine, find
from precast.torch._routines.definitions import reference

__all__ = ["Call", "Routine", "find", "reference", "result_shape"]
