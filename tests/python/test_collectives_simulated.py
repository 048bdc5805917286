"""The GPU's collectives and their watchdog, on the simulator, whose NCCL has one rank and plays the others' faults."""

import pytest

from test_cards import pytestmark, simulated  # noqa: F401

TRAIN = """
import rabbet as rb
from rank_processes import check_training, train
check_training([train(rb.Communicator(device="cuda"))])
"""

FAIL = """
import time
import rabbet as rb
from rank_processes import chain_of_sums, error_of
ranks = rb.Communicator(device="cuda", timeout={timeout})
step = chain_of_sums(ranks)
x = rb.tensor([1.0, 2.0], device="cuda")
time.sleep({idle})
def run():
    for _ in range(40):
        assert step(x).numpy().tolist() == [12, 18]
print(error_of(run), error_of(run), error_of(ranks.barrier), sep="\\n")
"""


def test_one_rank_trains(simulated):  # noqa: F811
    simulated(TRAIN, 90, RABBET_SIMULATOR_SMS=4)


@pytest.mark.parametrize(
    ("fault", "timeout", "message"),
    [("stall", 0.5, "did not answer within"), ("error", 1000, "a rank was lost"), ("other", 1000, "ranks disagree")],
)
def test_a_fault_in_a_graph_is_an_error_at_the_wait_and_ever_after(simulated, fault, timeout, message):  # noqa: F811
    script = FAIL.format(timeout=timeout, idle=0.7 if fault == "stall" else 0)  # idling is no fault
    errors = simulated(script, 90, RABBET_SIMULATOR_SMS=4, RABBET_SIMULATOR_NCCL=fault).splitlines()
    assert len(errors) == 3 and all(message in error for error in errors), errors
    assert errors[0].endswith("on cuda:0")
