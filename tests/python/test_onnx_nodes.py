"""ONNX's own node tests on plain numeric tensors: each passes, or is a known refusal.

Those of Bernoulli are left out, since they expect the numbers that NumPy drew.
It needs only onnx and pytest. `pytest -s` prints the counts.
"""

import os
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from onnx_models import write_case

ROOT = Path(__file__).parents[2]

ELEMENT_TYPES = {
    code
    for name, code in onnx.TensorProto.DataType.items()
    if re.fullmatch("BOOL|U?INT(2|4|8|16|32|64)|B?FLOAT(16)?|FLOAT8E(4M3FN|5M2)|DOUBLE", name)
}


def known_refusals():
    lines = Path(__file__).with_name("onnx_refusals.txt").read_text().splitlines()
    return dict(line.split(maxsplit=1) for line in lines if not line.startswith("#"))


def is_plain(case):
    graph = case.model.graph
    return {value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]} <= ELEMENT_TYPES


@pytest.fixture(scope="module")
def verdicts(rabbet, tmp_path_factory):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = {case.name: case for case in collect_testcases(None) if is_plain(case) and "bernoulli" not in case.name}
    root = tmp_path_factory.mktemp("nodes")
    folders = [write_case(root / name, case.model, *case.data_sets[0]) for name, case in sorted(cases.items())]

    def check(batch):
        """A process that dies fails one case, and the rest go to another."""
        lines = {}
        while batch:
            done = rabbet("check", *batch, env={"OMP_NUM_THREADS": "1"})
            printed = re.findall("^(?:PASS|FAIL) .*", done.stdout, re.MULTILINE)
            if len(printed) < len(batch):
                printed.append(f"DIED with status {done.returncode}: {done.stderr[-200:]}")
            lines |= {folder.name: line.replace(str(folder), "") for folder, line in zip(batch, printed, strict=False)}
            batch = batch[len(printed) :]
        return lines

    # Neighbours share kernels, so they stay together. Some are slow, so each process gets runs from all over.
    processes = min(len(os.sched_getaffinity(0)), 16)
    batches = [[folder for i, folder in enumerate(folders) if i // 8 % processes == own] for own in range(processes)]
    with ThreadPoolExecutor(processes) as pool:
        return {name: line for lines in pool.map(check, batches) for name, line in lines.items()}


def test_each_case_passes_or_is_a_known_refusal(verdicts):
    refusals = known_refusals()
    surprises = [
        f"{name}: {verdict[:240]}"
        for name, verdict in sorted(verdicts.items())
        if not (refusals[name] in verdict if name in refusals else verdict.startswith("PASS"))
    ]
    if f"onnx=={onnx.__version__}" in (ROOT / "requirements" / "test.txt").read_text().split():
        surprises += [f"{name}: no such case" for name in refusals.keys() - verdicts.keys()]
    if surprises:
        pytest.fail("\n".join([f"{len(surprises)} surprises with onnx {onnx.__version__}", *surprises[:40]]), False)


def test_nine_in_ten_pass(rabbet, verdicts):
    passed = sum(verdict.startswith("PASS") for verdict in verdicts.values())
    print(f"\n{passed} of {len(verdicts)} node tests of onnx {onnx.__version__} pass on {rabbet.device}")
    assert passed >= 0.9 * len(verdicts) > 1000
