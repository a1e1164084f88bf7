"""The builder's own errors. The command line reports any `PrecastError` without a traceback."""

from precast_build.spec.errors import PrecastError


class BuildError(PrecastError):
    """A mistake in the input or a failed build step. The message names the cause and the fix."""


class CaseError(BuildError):
    """A catalog's case cannot be served. The message starts with its key, if it has its own."""


class UnsuitedError(BuildError):
    """A schedule does not apply to its function. That is no fault, so it is not reported."""


class SlowCodeError(BuildError):
    """The compiler made a kernel that would be right, but slower than it was written."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause, advice)  # both, so that it can be pickled
        self.cause, self.advice = cause, advice

    def __str__(self) -> str:
        return f"{self.cause}: {self.advice}"
