"""Every writer is stopped in the middle of its file, by a limit on file sizes. The old file must stay whole."""

import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rabbet as rb
from onnx_models import model, node, port, random

ROOM = 200  # bytes: more than the header of a .npy file, and less than any whole file here
SAVE = "import rabbet, signal; signal.signal(signal.SIGXFSZ, signal.{handler}); rabbet.{call}"
WRITERS = {
    "output_0.npy": "run m.onnx in/x.npy --out out",
    "table.csv": "run m.onnx in --out out/table.csv",
    "table.jsonl": "run m.onnx in --out out/table.jsonl",
    "page.html": "profile m.onnx in/x.npy --html out/page.html",
    "trace.json": "profile m.onnx in/x.npy --trace out/trace.json",
    "saved.npy": "save_npy('out/saved.npy', rabbet.ones([999]))",
    "saved.safetensors": "save_safetensors('out/saved.safetensors', {'w': rabbet.ones([999])})",
}


@pytest.mark.parametrize("killed", [False, True], ids=["full", "killed"])
@pytest.mark.parametrize("name", WRITERS)
def test_the_old_file_survives(rabbet, save, tmp_path, name, killed):
    """Ignored, the signal makes `write` fail as a full disk does. Otherwise it ends the process on the spot."""
    handler = signal.SIG_DFL if killed else signal.SIG_IGN

    def limit():
        signal.signal(signal.SIGXFSZ, handler)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, ROOM))

    save("m.onnx", model([node("Neg", "x")], [port("x", ["n", 4])]))
    save("in/x.npy", random(50, 4))
    target = save(f"out/{name}", "old")
    if name.startswith("saved"):
        line = [sys.executable, "-B", "-c", SAVE.format(handler=handler.name, call=WRITERS[name])]
    else:
        line = rabbet.line(*WRITERS[name].split())
    environment = rabbet.environment | {"RABBET_CACHE_DIR": "", "PYTHONPATH": str(Path(rb.__file__).parents[1])}
    done = subprocess.run(line, cwd=tmp_path, env=environment, preexec_fn=limit, capture_output=True, text=True)

    assert target.read_text() == "old"
    drafts = [path for path in target.parent.iterdir() if path != target]
    if killed:
        assert done.returncode == -signal.SIGXFSZ
        assert [(path.name[0], path.stat().st_size) for path in drafts] == [(".", ROOM)]
    else:
        assert done.returncode == 1 and f"{name}: cannot write: File too large" in done.stderr and not drafts
