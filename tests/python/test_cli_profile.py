"""`rabbet profile`: its numbers, its files, and its page in a browser."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import combinations, pairwise

import numpy as np
import onnx
import pytest
from onnx import helper

from onnx_models import model, node, port, random, residual_classifier

HOSTILE = "</script><img src=x onerror=console.error(1)><!--<script>\"'&amp;{{page.js}}\x1b\n"


@pytest.fixture
def profile_of(rabbet, save):
    def run(proto, *flags):
        return json.loads(rabbet.succeeds("profile", save("model.onnx", proto), *flags, "--json"))

    return run


def step_with(profile, operation):
    (step,) = (step for step in profile["steps"] if operation in step["operations"])
    return step


def hostile_model():
    """Its stem's name also ends in a byte that is not UTF-8."""
    proto = residual_classifier()
    proto.graph.node[0].name = HOSTILE + "@@"
    return proto.SerializeToString().replace(b"\n@@", b"\n\xff@")


def loop_model():
    """Doubles x as often as the input `count` says."""
    nodes = [node("Identity", "go", "again"), node("Add", "old old", "new", name="double")]
    inputs = [port("i", [], np.int64), port("go", [], bool), port("old", [64])]
    body = helper.make_graph(nodes, "body", inputs, [port("again", [], bool), port("new", [64])])
    ports = [port("x", [64]), port("count", [], np.int64)]
    return model([node("Loop", "count yes x", body=body)], ports, weights={"yes": True})


@pytest.mark.parametrize("tune", ["off", "quick", "full"])
def test_every_step_has_a_time_and_a_floor(profile_of, tune):
    profile = profile_of(residual_classifier(), "--shape", "2x3x16x16", "--tune", tune)
    steps = profile["steps"]
    assert profile["inputs"] == {"x": {"dtype": "f32", "shape": [2, 3, 16, 16]}}
    assert {"stem", "block", "head"} <= {label for step in steps for label in step["labels"]}
    assert profile["call_us"] > 0 and all(step["microseconds"] > 0 for step in steps)
    assert profile["steps_us"] == pytest.approx(sum(step["microseconds"] for step in steps))
    assert profile["floor_us"] == pytest.approx(sum(max(step["floor_us"].values()) for step in steps))
    for step in steps:
        assert step["floor_us"] == {
            "arithmetic": pytest.approx(1e6 * step["work"]["operations"] / profile["operations_per_second"]["f32"]),
            "memory": pytest.approx(1e6 * step["work"]["bytes"] / profile["bytes_per_second"]),
        }


@pytest.mark.parametrize(
    ("operator", "attributes", "x", "w", "results", "multiply_adds"),
    [
        ("MatMul", {}, (3, 8, 16), (16, 24), 3 * 8 * 24, 3 * 8 * 24 * 16),
        ("Conv", {"group": 2}, (1, 32, 6, 6), (16, 16, 3, 3), 16 * 4 * 4, 16 * 4 * 4 * 16 * 9),
        ("ConvTranspose", {"strides": [2, 2]}, (1, 16, 5, 5), (16, 8, 2, 2), 8 * 10 * 10, 16 * 25 * 8 * 4),
    ],
)
def test_work_of_a_product(rabbet, save, operator, attributes, x, w, results, multiply_adds):
    proto = model([node(operator, "x w", **attributes)], [port("x", x)], weights={"w": random(*w)})
    steps = json.loads(rabbet.succeeds("explain", save("model.onnx", proto), "--target", "cpu", "--json"))["steps"]
    work = {"operations": 2 * multiply_adds, "precision": "f32", "bytes": 4 * (np.prod(x) + np.prod(w) + results)}
    assert [step["work"] for step in steps if step["work"]["operations"]] == [work]


def test_a_gather_reads_only_its_rows(profile_of):
    proto = model([node("Gather", "table ids")], [port("ids", [5], np.int64)], weights={"table": random(1000, 32)})
    profile = profile_of(proto)
    assert step_with(profile, "gather")["work"] == {"operations": 0, "precision": None, "bytes": 5 * (8 + 2 * 32 * 4)}
    assert profile["operations_per_second"] == {}


def test_values_that_live_together_lie_apart(profile_of):
    profile = profile_of(residual_classifier())
    values = [
        (index, index + value["steps"] - 1, value["offset"], value["offset"] + value["bytes"])
        for index, step in enumerate(profile["steps"])
        for value in step["placements"]
    ]
    assert len(values) >= 3
    assert all(first < last < len(profile["steps"]) for first, last, _, _ in values)
    assert max(end for _, _, _, end in values) <= profile["activation_bytes"]
    for (_, last, begin, end), (first, _, other_begin, other_end) in combinations(values, 2):
        taken_over = first == last and begin == other_begin
        assert last < first or taken_over or end <= other_begin or other_end <= begin


def test_a_loop_counts_each_run(profile_of, save):
    profile = profile_of(loop_model(), f"count={save('count.npy', np.array(100))}")
    step = step_with(profile, "add")
    assert step["runs"] == 100 and profile["steps_us"] >= 100 * step["microseconds"] > 0
    assert {step["microseconds"] for step in profile["steps"] if step["winner"]["provider"] == "host"} == {None}


def test_table_is_short_and_printable(rabbet, save):
    lines = rabbet.succeeds("profile", save("model.onnx", hostile_model()), errors="replace").splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["device", "call", "steps", "floor"]
    times = [float(line.split()[1]) for line in lines[6:]]
    assert len(times) >= 4 and times == sorted(times, reverse=True)
    assert all(line.isprintable() for line in lines) and any("</script>" in line for line in lines)


def test_files_hold_the_same_profile(profile_of, tmp_path):
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    profile = profile_of(hostile_model(), "--html", page, "--trace", trace)
    assert HOSTILE + "\ufffd@" in [label for step in profile["steps"] for label in step["labels"]]

    text = page.read_text(encoding="utf-8")
    data = re.search(r'type="application/json">(.*?)</script>', text)[1]
    assert "<" not in data and json.loads(data) == profile
    assert re.findall(r"https?://[^\"]*", text) == ["http://www.w3.org/2000/svg"]

    events = json.loads(trace.read_text(encoding="utf-8"))["traceEvents"]
    slices = [event for event in events if "nodes" in event["args"]]
    assert [event["args"]["nodes"] for event in slices] == [step["labels"] for step in profile["steps"]]
    assert all(event["ts"] + event["dur"] == following["ts"] for event, following in pairwise(slices))
    assert slices[-1]["ts"] + slices[-1]["dur"] == pytest.approx(profile["steps_us"], abs=0.1)


def test_the_name_of_the_file_stays_text(rabbet, save, tmp_path):
    path, page = save('é <img src=x> "&amp;.onnx', residual_classifier()), tmp_path / "page.html"
    rabbet.succeeds("profile", path, "--html", page)
    text = page.read_text(encoding="utf-8")
    assert "<img" not in text
    assert json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])["model"].endswith(path.name)


def test_a_failure_leaves_the_files_alone(rabbet, save, tmp_path):
    page = save("out/page.html", "old")
    proto = model([node("Gather", "table ids")], [port("ids", [1], np.int64)], weights={"table": random(4, 4)})
    path = save("model.onnx", proto)
    assert "out of range" in rabbet.refuses("profile", path, save("ids.npy", np.array([9])), "--html", page)
    assert "cannot write" in rabbet.refuses("profile", path, "--html", page, "--trace", tmp_path / "absent" / "trace")
    assert list(page.parent.iterdir()) == [page] and page.read_text() == "old"


def test_steps_carry_nvtx_ranges_into_a_graph(rabbet, save, tmp_path):
    simulator = rabbet.path.parent / "simulator"
    if not (simulator / "libnvtx_listener.so").exists():
        pytest.skip("this build has no GPU simulator, or no NVTX")
    values = "xabcdy"
    nodes = [node("CumSum", f"{old} axis", new, name=f"to_{new}") for old, new in pairwise(values)]
    path = save("model.onnx", model(nodes, [port("x", [4])], weights={"axis": 0}))
    environment = {"LD_LIBRARY_PATH": str(simulator), "RABBET_CACHE_DIR": str(tmp_path / "cache")}
    environment["RABBET_CUDA_ROOTS"] = ""  # importing the package may have put the real NVRTC there
    environment["NVTX_INJECTION64_PATH"] = str(simulator / "libnvtx_listener.so")
    done = rabbet("run", path, *[save("x.npy", random(4))] * 3, "--device", "cuda", env=environment)
    assert done.returncode == 0, done.stderr
    # The first call launches each step. The second captures the inner ones, and then both it and the third replay them.
    lines = done.stderr.splitlines()
    assert lines[::2] == [f"push cumsum: to_{value}" for value in "abcdy" + "bcd" + "ay" + "ay"]
    assert set(lines[1::2]) == {"pop"}


class Rendered(HTMLParser):
    """Each element as [tag, attributes, the text that it starts with]."""

    def __init__(self, text):
        super().__init__()
        self.elements = []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append([tag, dict(attrs), ""])

    def handle_data(self, data):
        if self.elements:
            self.elements[-1][2] += data

    def steps_of(self, tag):
        return [int(found["data-step"]) for name, found, _ in self.elements if name == tag and "data-step" in found]

    def texts_of(self, tag):
        return [text.strip() for name, _, text in self.elements if name == tag]


def render(page):
    """The document after its scripts have run, and what they logged."""
    assert shutil.which("chromium"), "this test needs chromium, which `./dev test --full` installs"
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--enable-logging=stderr", "--window-size=1280,900"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    line = ["chromium", *flags, f"--user-data-dir={page.parent / 'browser'}", "--dump-dom", page.as_uri()]
    done = subprocess.run(line, capture_output=True, encoding="utf-8", timeout=300, check=True)
    return Rendered(done.stdout), [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


@pytest.mark.slow
def test_page_in_a_browser(profile_of, tmp_path):
    page = tmp_path / "page.html"
    profile = profile_of(hostile_model(), "--html", page, "--tune", "full")
    steps = profile["steps"]
    # Acts as a reader would. The one line that it logs shows that an error would be seen.
    reader = """<script type="module">
      const filter = document.getElementById("filter");
      for (const words of ["onerror", ""]) {
        filter.value = words;
        filter.dispatchEvent(new Event("input"));
        if (words) document.querySelector("#steps td").click();
      }
      console.log("read");
    </script>"""
    page.write_text(page.read_text(encoding="utf-8") + reader, encoding="utf-8")
    document, console = render(page)

    assert len(console) == 1 and '"read"' in console[0], console
    assert document.texts_of("h1") == ["model.onnx"]
    assert document.steps_of("tr") == document.steps_of("g") == list(range(len(steps)))
    assert sorted(document.steps_of("circle")) == [i for i, step in enumerate(steps) if step["work"]["operations"]]
    assert document.steps_of("rect") == [i for i, step in enumerate(steps) for _ in step["placements"]]
    shown = HOSTILE.replace("\x1b\n", r"\x1b\x0a") + "\ufffd@"
    assert any(shown in text for text in document.texts_of("bdi")) and any(shown in p for p in document.texts_of("p"))
    assert document.texts_of("img") == [] and len(document.texts_of("script")) == 3
    clicked = next(step for step in steps if any("onerror" in label for label in step["labels"]))
    assert f"{steps.index(clicked) + 1}. {' + '.join(clicked['operations'])}" in document.texts_of("h2")
    for candidate in [clicked["winner"], *clicked["others"]]:
        assert any(candidate["name"] in text for tag in ("b", "td", "p") for text in document.texts_of(tag))


@pytest.mark.slow
def test_page_of_a_model_with_no_product_and_no_block(profile_of, save, tmp_path):
    page = tmp_path / "page.html"
    profile = profile_of(loop_model(), f"count={save('count.npy', np.array(100))}", "--html", page)
    document, console = render(page)
    assert console == [] and len(document.steps_of("tr")) == len(profile["steps"])
    assert "No step multiplies matrices." in document.texts_of("text")


def test_no_output_replaces_an_input_or_another_output(rabbet, save, tmp_path):
    path, data, link = tmp_path / "model.onnx", tmp_path / "weights", tmp_path / "link"
    onnx.save(residual_classifier(), path, save_as_external_data=True, location=data.name, size_threshold=0)
    x, labels = save("folder/output_0.npy", random(1, 3, 16, 16)), save("labels.csv", "cat")
    os.link(path, link)
    before = [file.read_bytes() for file in (path, data, x, labels)]
    for command, *words in [
        ("profile", "--html", path),
        ("profile", "--trace", link),
        ("profile", "--html", data),
        ("profile", f"x={x}", "--html", x),
        ("run", x, "--out", x.parent),
        ("run", x.parent, "--labels", labels, "--out", labels),
        ("run", x.parent, "--format", "csv", "--out", x),
    ]:
        assert "is also an input" in rabbet.refuses(command, path, *words)
    assert before == [file.read_bytes() for file in (path, data, x, labels)]
    assert "one file" in rabbet.refuses("profile", path, "--html", "new", "--trace", "./new", cwd=tmp_path)


def test_it_warns_just_when_the_measurements_disagree(rabbet, save, tmp_path):
    """Two threads that spin on one core take turns, so whatever needs both of them crawls."""
    path, page = save("model.onnx", model([node("Relu", "x")], [port("x", [4096])])), tmp_path / "page.html"
    done = rabbet(
        *("profile", path, "--device", "cpu", "--json", "--html", page),
        env={"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "active", "OMP_PLACES": "threads(1)"},
    )
    profile = json.loads(done.stdout)
    call, steps, floor, warning = (profile[name] for name in ("call_us", "steps_us", "floor_us", "warning"))
    assert bool(warning) == (max(steps, floor) > 10 * call or call > 10 * steps + 1000)
    assert done.stderr == (f"rabbet: warning: {warning}\n" if warning else "")
    assert f'"warning":"{warning}"' in page.read_text(encoding="utf-8")


def test_help_shows_no_limit_in_words(rabbet):
    assert not re.search(r"\d{12}", rabbet.succeeds("profile", "--help"))
