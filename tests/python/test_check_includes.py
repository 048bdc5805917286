import runpy
from pathlib import Path

import pytest

findings = runpy.run_path(str(Path(__file__).parents[2] / "tools/check_includes.py"))["findings"]

HEADERS = ["include/rabbet/a.h", "src/core/a.h", "src/plan/a.h", "src/api/a.h", "src/formats/a.h", "tests/a.h"]
HEADERS += ["src/backends/cuda/codegen/a.h", "src/backends/cuda/hopper/device/a.cuh"]


@pytest.mark.parametrize(
    ("source", "include", "allowed"),
    [
        ("src/plan/x.cpp", '"core/a.h"', True),
        ("src/plan/x.cpp", '"a.h"', True),
        ("src/core/x.cpp", '"rabbet/a.h"', True),
        ("src/core/x.cpp", '"plan/a.h"', False),
        ("src/core/x.cpp", '"../plan/a.h"', False),
        ("src/core/x.cpp", '"tests/a.h"', False),
        ("src/backends/cuda/x.cu", "<api/a.h>", False),
        ("src/backends/cuda/x.cpp", "<cudnn.h>", True),
        ("src/backends/cuda/stem/x.cpp", '"backends/cuda/codegen/a.h"', True),
        ("src/backends/cuda/hopper/x.cpp", '"backends/cuda/hopper/device/a.cuh"', True),
        ("src/backends/cuda/stem/x.cuh", '"backends/cuda/hopper/device/a.cuh"', False),
        ("src/backends/cuda/codegen/x.cpp", '"backends/cuda/hopper/device/a.cuh"', False),
        ("src/backends/cuda/runtime/x.cpp", '"backends/cuda/codegen/a.h"', False),
        ("src/formats/x.cpp", '"core/a.h"', True),
        ("src/formats/onnx/x.cpp", '"formats/a.h"', True),
        ("src/formats/onnx/x.cpp", '"core/a.h"', False),
        ("cli/x.cpp", "<rabbet/a.h>", True),
        ("cli/x.cpp", '"api/a.h"', False),
        ("include/rabbet/x.h", '"core/a.h"', False),
        ("include/rabbet/x.h", "<cuda.h>", False),
    ],
)
def test_direction(source, include, allowed, tmp_path):
    for name in [*HEADERS, source]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#include <vector>\n#include {include}\n" if name == source else "")
    assert [finding.split(": ")[0] for finding in findings(tmp_path)] == ([] if allowed else [f"{source}:2"])
