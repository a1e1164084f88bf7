"""Precast's errors. Every message names the cause and the fix."""


class PrecastError(Exception):
    """The base of every error that Precast raises."""


class InputError(PrecastError, ValueError):
    """An argument has the wrong type, dtype, shape, device or value."""


class UnsupportedError(PrecastError):
    """The wheel holds no kernel for this GPU or this format."""


class DriverError(PrecastError):
    """The NVIDIA driver is missing or too old, or it reported a failure."""


class PackError(PrecastError):
    """A kernel pack is damaged, or was written by a newer release."""
