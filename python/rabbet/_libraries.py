"""Where the package keeps what other programs load."""

from pathlib import Path

from ._core import Error

PACKAGE = Path(__file__).absolute().parent


def c_include_dir() -> str:
    """The folder that holds rabbet/c_api.h."""
    return str(PACKAGE / "include")


def c_library_dir() -> str:
    """The folder that holds librabbet_c.so."""
    return str(PACKAGE / "lib")


def onnxruntime_plugin() -> str:
    """The library to give to `onnxruntime.register_execution_provider_library`."""
    path = PACKAGE / "lib" / "librabbet_onnxruntime.so"
    if not path.is_file():
        raise Error(
            "this build of Rabbet has no plug-in for onnxruntime, since it found no headers of onnxruntime 1.24 or "
            "later. Build it where conda-forge can be reached, or name their folder: "
            "pip install -Ccmake.define.RABBET_ONNXRUNTIME_HEADERS=FOLDER"
        )
    return str(path)
