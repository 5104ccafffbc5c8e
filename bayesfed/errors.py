"""The two ways in which bayesfed fails on purpose."""


class BayesfedError(Exception):
    """A failure whose message is all that the user needs to see."""


class UserError(BayesfedError, ValueError):
    """A mistake in the settings, files or arguments. Commands exit with 2."""


class RunError(BayesfedError, RuntimeError):
    """A run that could not go on. Commands exit with 1."""
