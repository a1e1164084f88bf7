"""The one error that the command line reports without a traceback."""


class BuildError(Exception):
    """A mistake in the input or a failed build step. The message names the cause and the fix."""
