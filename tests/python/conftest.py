"""Fixtures that several of these modules use."""

from support.checkpoints import write

__all__ = ["write"]
