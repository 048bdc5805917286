"""The `rabbet` command, which is the C++ program that the package carries."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a program inherits that
    os.environ.setdefault("RABBET_PYTHON", sys.executable)  # for `quantize`, which comes back to this package
    os.execv(Path(__file__).parent / "bin" / "rabbet", ["rabbet", *sys.argv[1:]])


if __name__ == "__main__":
    main()
