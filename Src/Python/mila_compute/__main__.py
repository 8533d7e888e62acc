"""Convert a PyTorch memory snapshot into a trace for `mila-compute replay`."""

import argparse
from pathlib import Path

from mila_compute.snapshot import SnapshotError, convert


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="python -m mila_compute", description=__doc__)
    parser.add_argument("snapshot", type=Path, help="what torch.cuda.memory._dump_snapshot wrote")
    parser.add_argument("trace", type=Path, help="the trace to write")
    arguments = parser.parse_args()
    try:
        if arguments.trace.exists() and arguments.trace.samefile(arguments.snapshot):
            parser.error("the trace would overwrite the snapshot")
        result = convert(arguments.snapshot)
        arguments.trace.write_text("\n".join(result.lines) + "\n")
    except (SnapshotError, OSError) as error:
        parser.exit(2, f"{arguments.snapshot}: {error}\n")
    print(
        f"{result.allocations} allocations, after {result.earlier_blocks} blocks from before the recording. "
        f"Left out: {result.failed_allocations} failed allocations."
    )


if __name__ == "__main__":
    main()
