"""Copies the headers that the plug-in needs from conda-forge's onnxruntime. Usage: fetch_onnxruntime.py FOLDER

No wheel has them. They are the same on every processor.
"""

import asyncio
import json
import shutil
import sys
import tempfile
from pathlib import Path

import rattler  # type: ignore[import-not-found, unused-ignore]

PACKAGE = "onnxruntime-cpp ==1.24.2 hc421db2_0_cpu"
SHA256 = "b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c"


async def fetch(folder: Path) -> None:
    found = await rattler.Gateway().query(["conda-forge"], ["linux-64"], [PACKAGE], recursive=False)
    records = [record for records in found for record in records if record.sha256 == bytes.fromhex(SHA256)]
    if not records:
        sys.exit(f"conda-forge has no {PACKAGE} with the digest {SHA256}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as prefix:
        await rattler.install(records[:1], prefix, show_progress=False)
        headers = Path(prefix, "include/onnxruntime/core/session")
        (record,) = Path(prefix).glob("conda-meta/*.json")
        shutil.copy(Path(json.loads(record.read_text())["extracted_package_dir"], "info/licenses/LICENSE"), headers)
        shutil.rmtree(folder, ignore_errors=True)
        headers.rename(folder)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1])))
