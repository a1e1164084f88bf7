"""Cuts the host's work in a decoding step, which Precast's kernels would otherwise wait for.

Each shortcut takes the place of one method of vLLM's runner, and calls it for any other step.
"""
