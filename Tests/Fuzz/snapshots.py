"""For Atheris: any bytes convert, or are refused with SnapshotError. It takes libFuzzer's arguments."""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports():
    from mila_compute.snapshot import SnapshotError, convert


def main() -> None:
    with tempfile.NamedTemporaryFile() as file:
        path = Path(file.name)

        def attempt(data: bytes) -> None:
            path.write_bytes(data)
            with contextlib.suppress(SnapshotError):
                convert(path)

        atheris.Setup(sys.argv, attempt)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
