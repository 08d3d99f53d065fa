"""What a frame's computation raises."""

from .._errors import Error


class StepFailed(Error):
    """A step failed on a partition. The message names both, and `__cause__` has the traceback."""
