"""Every kernel of three models compiles for each kind of card, and keeps within that card's limits."""

import re
from pathlib import Path

import pytest

SIMULATOR = Path(__file__).parents[2] / "build" / "simulator"
pytestmark = pytest.mark.skipif(not (SIMULATOR / "libnvrtc.so.13").exists(), reason="needs the simulator of CUDA 13")

# KiB for a block, from the CUDA programming guide. Each card has 65,536 registers for one.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
LAUNCH = re.compile(r"(rabbet\w*), .* of (\d+) threads .*, (\d+) shared bytes, (\d+) registers, (\d+) bytes spilled")
TO_STDOUT = "import os; os.dup2(1, 2)\n"


@pytest.fixture
def simulated(python):
    def run(script, architecture, **settings):
        settings |= {"LD_LIBRARY_PATH": SIMULATOR, "RABBET_SIMULATOR_ARCH": architecture}
        return python(TO_STDOUT + script, RABBET_CUDA_ROOTS="", **settings)

    return run


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_kernels_fit_the_card(simulated, architecture):
    script = "import card_models; card_models.run_all()"
    trace = simulated(script, architecture, RABBET_SIMULATOR_IDLE=1, RABBET_SIMULATOR_TRACE=1)
    launches = {(name, *map(int, numbers)) for name, *numbers in LAUNCH.findall(trace)}
    for name, threads, shared, registers, spilled in launches:
        assert 0 < registers <= 255, name
        assert threads * registers <= 65536, name
        assert shared <= SHARED_KIB[architecture] << 10, name
        assert spilled <= 256, name
    names = " ".join(name for name, *_ in launches)
    assert "conv" in names
    if architecture >= 80:
        assert "split_weights" in names
        assert "attention" in names


SHOW = """
import os, rabbet as rb
os.environ.pop("RABBET_CUDA_ROOTS", None)
try:
    x = rb.ones([256, 256], "f16", "cuda")
    function = rb.compile(lambda x: x @ rb.transpose(x), tune="off")
    properties = rb.Device("cuda").properties
    print(properties.compute_capability, properties.max_shared_bytes_per_block >> 10, end=" ")
    print(function.explain(x).steps[0].winner.provider, function(x).tolist()[0][0])
except rb.Error as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("architecture", "limit", "expected"),
    [
        (90, "sm_80", "80 163 ampere 256.0"),
        (90, "sm_89", "89 99 ampere 256.0"),
        (90, "sm_100", "90 227 hopper 256.0"),
        (90, "ampere", "RABBET_MAX_ARCH is 'ampere', but must name an architecture, such as sm_80"),
        (120, "sm_80", "RABBET_MAX_ARCH is sm_80, which has more shared memory than"),
        (100, "sm_90", "whose wgmma no later card has"),
    ],
)
def test_a_card_can_pass_for_an_older_one(simulated, architecture, limit, expected):
    assert expected in simulated(SHOW, architecture, RABBET_MAX_ARCH=limit)
