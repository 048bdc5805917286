"""onnxruntime's settings for a whole process, which libraries change on their way in. Rabbet needs none of them."""


def set_default_logger_severity(severity: int) -> None:
    """Changes nothing, since Rabbet keeps no log."""
    if severity not in range(5):
        raise ValueError(f"a severity is from 0 to 4, but got {severity!r}")


def set_default_logger_verbosity(verbosity: int) -> None:
    """Changes nothing, since Rabbet keeps no log."""


def disable_telemetry_events() -> None:
    """Changes nothing, since Rabbet sends nothing anywhere."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Changes nothing, since Rabbet finds NVIDIA's libraries when it needs them."""
