"""The failures that are shown as one message, without a traceback."""


class TrainerError(Exception):
    """Training cannot go on, and the message says why."""


class UserError(TrainerError):
    """A mistake in a file or a setting. The message names it and the fix."""


def first_line(error: BaseException) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0] if lines else ''}"
