import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import rabbet


@pytest.mark.slow
def test_the_cnn_learns_digits_within_a_minute(tmp_path):
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "examples/train_cnn.py", "--device", "cpu"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(rabbet.__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"449 held-out digits: ([\d.]+)%", done.stdout)[1]) >= 97
    assert "20/20" in done.stderr
    with Image.open(tmp_path / "loss.png") as plot:
        assert plot.size == (600, 350)
