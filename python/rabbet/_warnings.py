"""Where the engine's warnings go."""

import inspect
import warnings


def warn(message: bytes) -> None:
    """Blames the nearest line outside this package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__package__")).partition(".")[0] == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(message.decode(errors="backslashreplace"), RuntimeWarning, stacklevel=level)
