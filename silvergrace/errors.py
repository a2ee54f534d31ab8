"""The exceptions that users see."""


class InputError(ValueError):
    """A mistake in a file, a request or an argument. The message says where it is and what to do."""


class StaleError(RuntimeError):
    """A model that follows a state refuses to answer, as it may lack a change that stops an ad."""
