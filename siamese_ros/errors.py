"""User-facing exception types, whose messages state the cause."""


class SiameseRosError(Exception):
    """Base class of the errors that nodes and commands report without a traceback."""


class InputError(SiameseRosError, ValueError):
    """An invalid image, file or setting."""


class BackendError(SiameseRosError, RuntimeError):
    """A failure of an inference back end to run the model on this machine."""
