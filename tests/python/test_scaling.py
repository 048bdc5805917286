"""Ten times the nodes cost at most 15 times the processor time, and no more stack."""

import resource

import numpy as np
import pytest

import large_models
from large_models import STRUCTURES, build
from onnx_models import TOLERANCES, random, reference, relative_error

SMALL, LARGE, MOST_GROWTH = 5_000, 50_000, 15
STACK_BYTES = 256 << 10
ATTEMPTS = 4

PLANS = {"cpu": ["--device", "cpu"], "sm_90": ["--target", "sm_90", "--precision", "f16"]}
QUICK = {
    (large_models.read_view_chain, "sm_90"),
    (large_models.gathered_positions, "sm_90"),
    (large_models.reshaped_arithmetic, "cpu"),
    (large_models.segments, "cpu"),
}
CASES = [
    pytest.param(structure, plan, marks=() if (structure, plan) in QUICK else pytest.mark.slow)
    for structure in STRUCTURES
    for plan in PLANS
    if (structure, plan) != (large_models.segments, "sm_90")  # Segments cannot be predicted.
]


def shrink_stack():
    resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, STACK_BYTES))


def seconds_to_explain(rabbet, path, plan):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    rabbet.succeeds("explain", path, *PLANS[plan], env={"OMP_NUM_THREADS": "1"}, preexec_fn=shrink_stack)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@pytest.mark.parametrize(("structure", "plan"), CASES)
def test_planning_grows_in_step_with_the_graph(rabbet, save, structure, plan):
    small, large = (save(f"{size}.onnx", build(structure, size)) for size in (SMALL, LARGE))
    # A busy machine can spoil one attempt. A quadratic step spoils them all.
    growths = []
    while len(growths) < ATTEMPTS and min(growths, default=np.inf) > MOST_GROWTH:
        growths.append(seconds_to_explain(rabbet, large, plan) / seconds_to_explain(rabbet, small, plan))
    assert min(growths) <= MOST_GROWTH


@pytest.mark.parametrize("structure", STRUCTURES)
def test_long_chains_are_cut_without_changing_the_result(save, outputs_of, structure):
    proto = build(structure, 300)
    shapes = [[dim.dim_value for dim in given.type.tensor_type.shape.dim] for given in proto.graph.input]
    arguments = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    files = [save(f"{index}.npy", argument) for index, argument in enumerate(arguments)]
    results = outputs_of(save("model.onnx", proto), *files)
    for got, expected in zip(results, reference(proto, *arguments), strict=True):
        assert relative_error(got, expected) < TOLERANCES["f32"]
