import json
import runpy
import shutil
from pathlib import Path

import pytest

tidy = runpy.run_path(str(Path(__file__).parents[2] / "tools/tidy.py"))["main"]
PROGRAM = "clang-tidy-22"
pytestmark = pytest.mark.skipif(not shutil.which(PROGRAM), reason="`./dev lint` installs clang-tidy")


def complaints(folder, sources):
    for name, text in sources.items():
        (folder / name).write_text(text)
    files = [str(folder / name) for name in sources]
    commands = [
        {"directory": str(folder), "file": file, "command": f"c++ -std=c++20 -o x.o -c {file}"}
        for file in files
        if file.endswith(".cpp")
    ]
    (folder / "compile_commands.json").write_text(json.dumps(commands))
    return tidy(PROGRAM, str(folder), *files)


def test_local_names_may_clash(tmp_path):
    source = "namespace { int size = 1; }\n"
    assert complaints(tmp_path, {"a.cpp": source, "b.cpp": source}) is None


def test_the_files_of_a_unity_build_are_read(tmp_path):
    source, unity = tmp_path / "a.cpp", tmp_path / "Unity/unity_0.cxx"
    source.write_text("int* pointer = 0;\n")
    unity.parent.mkdir()
    unity.write_text(f'#include "{source}"\n')
    command = {"directory": str(tmp_path), "file": str(unity), "command": f"c++ -o x.o -c {unity}"}
    (tmp_path / "compile_commands.json").write_text(json.dumps([command]))
    assert "a.cpp:1:" in tidy(PROGRAM, str(tmp_path), str(source))


@pytest.mark.parametrize(
    ("source", "place", "check"),
    [
        ("\nint* pointer = 0;\n", "b.cpp:2:", "modernize-use-nullptr"),
        ("namespace n { int x; }\nusing n::x;\n", "b.cpp:2:", "misc-unused-using-decls"),
        ("#include <climits>\n#include <climits>\n", "b.cpp:2:", "readability-duplicate-include"),
        ('#include "bad.h"\n', "bad.h:1:", "readability-identifier-naming"),
    ],
)
def test_a_finding_names_its_own_file_and_line(source, place, check, tmp_path):
    found = complaints(tmp_path, {"a.cpp": "int fine = 1;\n", "b.cpp": source, "bad.h": "void BadName();\n"})
    assert place in found
    assert check in found
    assert "a.cpp" not in found
