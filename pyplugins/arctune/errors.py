"""The exceptions that arctune raises on purpose."""


class ArctuneError(Exception):
    """A failure whose message is meant for the user."""


class InputError(ArctuneError, ValueError):
    """A bad argument, tensor, model or data file."""


class SetupError(ArctuneError, RuntimeError):
    """Something that the job needs is missing from the machine or the install."""
