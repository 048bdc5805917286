"""The output file, which appears in one step or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from .._core import Error
from .network import all_tensors, embed, point_to, stored_bytes

MOST_BYTES_IN_ONE_FILE = 2_000_000_000  # a protobuf message ends at 2 GiB
PAGE_BYTES = 4096  # readers map external weights that start on a page


class Destination:
    def __init__(self, out: Path) -> None:
        self._out = out
        self._model = Path(os.path.realpath(out))  # a link survives
        self._weights = Path(f"{self._model}.data")
        self._inputs: list[Path] = []
        if self._model.exists() and not self._model.is_file():
            raise Error(f"{out}: is not a regular file, so it cannot be replaced")

    def refuse_overwriting(self, inputs: Iterable[Path]) -> None:
        self._inputs = list(inputs)
        self._check(self._model)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Beside the file, since a rename is atomic only within one file system."""
        try:
            folder = tempfile.TemporaryDirectory(prefix=".rabbet-", dir=self._model.parent)
        except OSError as error:
            raise Error(f"{self._out}: cannot write: {error.strerror}") from None
        with folder:
            yield Path(folder.name)

    def write(self, model: ModelProto, scratch: Path) -> int:
        """Takes the weights from the scratch folder, and gives the number of bytes written."""
        stored = [tensor for tensor in all_tensors(model) if uses_external_data(tensor)]
        drafts = {self._model: scratch / "model"}
        if model.ByteSize() + sum(ExternalDataInfo(tensor).length or 0 for tensor in stored) <= MOST_BYTES_IN_ONE_FILE:
            for tensor in stored:
                embed(tensor, stored_bytes(tensor, scratch))
        else:
            self._check(self._weights)
            drafts = {self._weights: scratch / "weights"} | drafts
            with durable(drafts[self._weights]) as file:
                for tensor in stored:
                    offset = file.seek(-file.tell() % PAGE_BYTES, os.SEEK_CUR)
                    point_to(tensor, self._weights.name, offset, file.write(stored_bytes(tensor, scratch)))
        with durable(drafts[self._model]) as file:
            file.write(model.SerializeToString())
        if self._weights in drafts:
            self._model.unlink(missing_ok=True)  # an old graph must never meet the new weights
        for target, draft in drafts.items():
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        return sum(target.stat().st_size for target in drafts)

    def _check(self, target: Path) -> None:
        if target.exists() and any(path.exists() and target.samefile(path) for path in self._inputs):
            raise Error(f"{target}: is also an input, so it will not be overwritten")


@contextlib.contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
