"""Ranks on the CPU, on loopback: as threads, or as processes where one must be lost."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rabbet as rb
from rank_processes import check_training, differ_in_shape, error_of, lose_a_rank, run_ranks, stall_a_rank, train

HAS_GLOO = any(backend.name == "gloo" for backend in rb.backends())
needs_gloo = pytest.mark.skipif(not HAS_GLOO, reason="this build has no Gloo")


@pytest.fixture
def together(tmp_path):
    """What `job(ranks)` returns on each rank."""

    def run(job, size=2):
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(lambda i: job(rb.Communicator(i, size, tmp_path, "cpu", timeout=60)), range(size)))

    return run


def either_way(function, is_compiled):
    return rb.compile(function, device="cpu", tune="off") if is_compiled else function


def values_of(rank):
    random = np.random.default_rng(rank)
    kinds = [np.float16, np.float32, np.float64, np.int8, np.uint16, np.int32, np.int64]
    return {
        "kinds": [(random.integers(-100, 100, (5, 3)) / 4).astype(np.int64).astype(kind) for kind in kinds],
        "strided": random.normal(size=(4, 6)).T[::2],
        "scalar": np.array(rank + 0.5, np.float32),
        "empty": np.zeros((0, 3), np.float32),
        "wide": np.array([2**60 + rank]),
    }


def as_tensors(tree):
    return rb.map_arrays(rb.from_dlpack, tree)


def assert_same(found, expected):
    for (path, ours), (_, theirs) in zip(rb.named_arrays(found), rb.named_arrays(expected), strict=True):
        assert ours.numpy().dtype == theirs.dtype, path
        if path == "strided":
            np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-14)
        else:
            np.testing.assert_array_equal(ours.numpy(), theirs, path)


@needs_gloo
@pytest.mark.parametrize("size", [2, 3])
def test_processes_give_the_result_of_one_rank_with_the_whole_batch(tmp_path, size):
    check_training(run_ranks(train, size, tmp_path))


def test_a_rank_that_is_alone_needs_no_folder_and_no_library():
    ranks = rb.Communicator(device="cpu")
    check_training([train(ranks)])
    x = rb.ones((2,), device="cpu")
    ranks.all_reduce(x)[...] = 5
    assert x.numpy().tolist() == [1, 1]


@needs_gloo
@pytest.mark.parametrize("is_compiled", [False, True])
def test_sums_and_broadcasts_of_a_tree(together, is_compiled):
    def job(ranks):
        both = either_way(lambda tree: (ranks.all_reduce(tree), ranks.broadcast(tree, root=1)), is_compiled)
        return both(as_tensors(values_of(ranks.rank)))

    total = rb.map_arrays(lambda a, b, c: np.asarray(a + b + c), *map(values_of, range(3)))
    for summed, sent in together(job, 3):
        assert_same(summed, total)
        assert_same(sent, values_of(1))


@needs_gloo
def test_a_mean_of_f16_does_not_overflow(together):
    means = together(lambda ranks: ranks.all_reduce(np.float16([60000, ranks.rank]), "mean").numpy().tolist())
    assert means == [[60000, 0.5]] * 2


@needs_gloo
def test_a_result_may_be_read_by_one_rank_alone_and_a_tensor_may_come_twice(together):
    def job(ranks):
        pick = either_way(lambda x: ranks.all_reduce([x, x, 3 * x])[2 * ranks.rank], True)
        return pick(rb.full((100,), ranks.rank + 1.0, device="cpu")).numpy().tolist()

    assert together(job) == [[3] * 100, [9] * 100]


@needs_gloo
def test_the_gradient_of_a_mean_is_that_of_all_the_ranks_losses(together):
    def job(ranks):
        weight = [2.0, 5.0][ranks.rank]
        gradient = rb.grad(lambda x: weight * rb.sum(ranks.all_reduce(x * x, "mean")))
        return gradient(rb.full((2,), ranks.rank + 1.0, device="cpu")).numpy().tolist()

    assert together(job) == [[7, 7], [14, 14]]  # of (2 + 5) * (a * a + b * b) / 2


@needs_gloo
def test_ranks_may_have_batches_of_different_and_changing_lengths(together):
    def job(ranks):
        total = either_way(lambda x: ranks.all_reduce(rb.sum(x, 0)), True)
        return [total(rb.ones((3 + n + n * ranks.rank, 2), device="cpu")).numpy()[0] for n in range(8)]

    assert together(job) == [[6 + 3 * n for n in range(8)]] * 2


@needs_gloo
def test_buckets_leave_during_the_backward_pass(together):
    def loss_of(layers, x):
        for layer in layers:
            x = rb.tanh(x @ layer)
        return rb.sum(x)

    def job(ranks):
        step = either_way(lambda layers, x: ranks.all_reduce(rb.grad(loss_of)(layers, x)), True)
        layers = [rb.TensorSpec((1700, 1700))] * 6  # 11 MiB each
        steps = step.predict(layers, rb.TensorSpec((4096, 1700)), target="cpu").steps
        return "".join("r" if "all_reduce" in s.operations else "m" * ("matmul" in s.operations) for s in steps)

    for order in together(job):
        assert re.fullmatch("m{9,10}rm{3,5}rm{3,5}r", order), order


@needs_gloo
@pytest.mark.parametrize(
    "call",
    [
        lambda ranks: ranks.all_reduce(np.ones(3 + 1000 * ranks.rank)),
        lambda ranks: ranks.all_reduce(np.ones(3, ["f4", "i4"][ranks.rank])),
        lambda ranks: ranks.all_reduce(np.ones(3), ["sum", "mean"][ranks.rank]),
        lambda ranks: ranks.all_reduce({name: np.ones(3) for name in ["ab", "ba"][ranks.rank]}),
        lambda ranks: ranks.broadcast(np.ones(3), root=ranks.rank),
        lambda ranks: ranks.barrier() if ranks.rank else ranks.all_reduce(np.ones(1, "i4")),
    ],
)
def test_ranks_that_disagree_get_an_error_and_then_no_other_result(together, call):
    for first, second in together(lambda ranks: [error_of(lambda: call(ranks)), error_of(ranks.barrier)]):
        assert "the ranks disagree" in first and "failed earlier" in second


@needs_gloo
def test_ranks_that_disagree_inside_compile_get_an_error(together):
    assert all("the ranks disagree" in error for error in together(differ_in_shape))


@needs_gloo
@pytest.mark.parametrize("size", [2, 3])
def test_a_killed_rank_gives_the_others_an_error(tmp_path, size):
    for first, second in run_ranks(lose_a_rank, size, tmp_path, victim=size - 1, timeout=1000):
        assert "the connection to a rank was lost" in first and "failed earlier" in second


@needs_gloo
def test_a_stalled_rank_gives_the_other_an_error(tmp_path):
    ((first, second),) = run_ranks(stall_a_rank, 2, tmp_path, victim=1, timeout=3)
    assert "did not answer within" in first and "failed earlier" in second


def own_sockets():
    """The local address of each TCP socket of this process, as Linux prints it."""
    links = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if f"socket:[{row[9]}]" in links}


@needs_gloo
def test_ranks_use_loopback_and_leave_nothing_behind(together, tmp_path):
    before = own_sockets()
    for _ in range(3):
        group = together(lambda ranks: (ranks.all_reduce(np.ones(2)), ranks))
        hosts = {address.partition(":")[0] for address in own_sockets() - before}
        assert hosts == {"0100007F"} and not list(tmp_path.iterdir())
        del group
    assert own_sockets() <= before


@needs_gloo
def test_a_meeting_that_fails_says_why(tmp_path):
    with pytest.raises(rb.Error, match=r"a rank did not come within 0.05 s: there is no .*rank-1"):
        rb.Communicator(0, 2, tmp_path, "cpu", timeout=0.05)
    with pytest.raises(rb.Error, match="is there already: two processes are rank 0, or an earlier meeting failed"):
        rb.Communicator(0, 2, tmp_path, "cpu")
    with pytest.raises(rb.Error, match="rank 1 expects 3 ranks on the CPU, but rank 0 expects 2"):
        rb.Communicator(1, 3, tmp_path, "cpu")
    with pytest.raises(rb.Error, match="cannot read the folder"):
        rb.Communicator(0, 2, tmp_path / "missing", "cpu")
    with pytest.raises(rb.Error, match="2 ranks need a folder"):
        rb.Communicator(0, 2, device="cpu")


@pytest.mark.skipif(HAS_GLOO, reason="this build has Gloo")
def test_a_build_without_gloo_says_so(tmp_path):
    with pytest.raises(rb.Error, match="need Gloo"):
        rb.Communicator(0, 2, tmp_path, "cpu")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda _: rb.Communicator(1, 1, device="cpu"), rb.Error, "no rank 1 in a group of 1"),
        (lambda _: rb.Communicator(device="cpu", timeout=float("nan")), rb.Error, "the timeout must be above 0"),
        (lambda _: rb.Communicator(device="cpu", interface="nowhere"), rb.Error, "no network interface 'nowhere'"),
        (lambda ranks: ranks.all_reduce(np.ones(2, "i4"), "mean"), rb.Error, "no mean of i32"),
        (lambda ranks: ranks.all_reduce(np.ones(2, bool)), rb.Error, "no sum of bool"),
        (lambda ranks: ranks.all_reduce(np.ones(2), "max"), ValueError, "must be 'sum' or 'mean'"),
        (lambda ranks: ranks.all_reduce(1.5), TypeError, "it takes arrays"),
        (lambda ranks: ranks.broadcast(np.ones(2), root=1), rb.Error, "no rank 1"),
        (lambda ranks: either_way(lambda x: ranks.barrier(), True)(np.ones(2)), rb.Error, "outside `compile`"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call(rb.Communicator(device="cpu"))
