"""This process's memory, in MB."""

import re
from pathlib import Path


def status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def resident():
    return status("VmRSS")


def peak():
    return status("VmHWM")
