"""NCCL, on one GPU. It needs only pytest, NCCL and the package: `pytest --noconftest` runs it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rabbet as rb
from rank_processes import check_training, differ_in_shape, error_of, lose_a_rank, run_ranks, stall_a_rank, train

if rb.Device("auto").kind == "cpu":
    pytest.skip("needs a GPU", allow_module_level=True)
if not (nccl := next(backend for backend in rb.backends() if backend.name == "nccl")).available:
    pytest.skip(nccl.detail, allow_module_level=True)

SHARING = {"device": "cuda:0", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}


def test_one_rank_trains_inside_a_compiled_step():
    check_training([train(rb.Communicator(device="cuda"))])


def test_one_rank_keeps_every_type():
    ranks = rb.Communicator(device="cuda")
    arrays = [np.arange(7).astype(kind) for kind in ("f2", "f4", "f8", "i1", "i4", "i8")]
    tensors = [rb.tensor(array, device="cuda") for array in arrays]
    for results in ranks.all_reduce(tensors), ranks.broadcast(tensors):
        for result, array in zip(results, arrays, strict=True):
            np.testing.assert_array_equal(result.numpy(), array, strict=True)
    assert "a tensor is on cpu" in error_of(lambda: ranks.all_reduce(arrays))


def train_and_then_differ(ranks):
    return train(ranks), differ_in_shape(ranks)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    try:
        return run_ranks(train_and_then_differ, 2, tmp_path_factory.mktemp("pair"), timeout=30, **SHARING)
    except AssertionError as failure:
        if reason := str(failure).partition("ncclCommInitRank: invalid usage")[2]:
            pytest.skip(f"NCCL refuses two ranks on one GPU{reason.splitlines()[0]}")
        raise


def test_two_processes_give_the_result_of_one_rank_with_the_whole_batch(pair):
    check_training([trained for trained, _ in pair])


def test_ranks_that_disagree_get_an_error(pair):
    assert all("the ranks disagree" in error for _, error in pair), pair


def test_a_killed_or_stalled_rank_gives_the_other_an_error(pair, tmp_path_factory):
    def errors_of(job, folder):
        return run_ranks(job, 2, folder, victim=1, timeout=8, **SHARING)[0]  # which must cover NCCL's start

    with ThreadPoolExecutor() as pool:
        for errors in pool.map(errors_of, [lose_a_rank, stall_a_rank], map(tmp_path_factory.mktemp, "ab")):
            assert all("a rank did not answer" in error or "a rank was lost" in error for error in errors), errors
