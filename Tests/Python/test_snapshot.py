import json
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest

from mila_compute import snapshot

PROGRAMS = Path(os.environ["MILA_PROGRAMS"])
RECORDED = PROGRAMS / "Data/Traces/mlp_two_streams.pickle"


def convert(tmp_path, data):
    path = tmp_path / "snapshot.pickle"
    path.write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
    return snapshot.convert(path)


def event(action, addr, size=8, stream=0):
    return {"action": action, "addr": addr, "size": size, "stream": stream}


def test_a_real_snapshot_replays_with_its_known_figures(tmp_path):
    trace = tmp_path / "out.trace"
    subprocess.run([sys.executable, "-m", "mila_compute", RECORDED, trace], check=True)
    result = json.loads(subprocess.check_output([PROGRAMS / "mila-compute", "replay", trace, "--dry-run", "--json"]))
    assert (result["allocations"], result["peak_live_bytes"]) == (119, 579_010_600)
    assert (result["streams"], result["live_at_end"]) == (2, 16)


def test_devices_earlier_blocks_and_failures_are_told_apart(tmp_path):
    first = [event("free_completed", 20), event("alloc", 1), event("free_requested", 9, 4), event("free_completed", 9)]
    second = [event("alloc", 1, 16), event("free_requested", 1), event("free_completed", 1), {"action": "oom"}]
    result = convert(tmp_path, {"device_traces": [first, second]})
    events = [line for line in result.lines if line[0] in "af"]
    assert events == ["a 4 0 1 0", "a 8 0 1 0", "f 0 0", "a 16 1 2 0", "f 2 1"]
    assert (result.allocations, result.earlier_blocks, result.failed_allocations) == (2, 1, 1)


def replayed_peak(tmp_path, data):
    trace = tmp_path / "out.trace"
    trace.write_text("\n".join(convert(tmp_path, data).lines) + "\n")
    output = subprocess.check_output([PROGRAMS / "mila-compute", "replay", trace, "--dry-run", "--json"])
    return json.loads(output)["peak_live_bytes"]


def test_blocks_from_before_the_history_count(tmp_path):
    gibi = 1 << 30
    blocks = [{"size": 8 * gibi, "state": "active_allocated"}, {"size": gibi, "state": "inactive"}]
    history = [event(action, 9 * gibi, gibi) for action in ("alloc", "free_requested", "free_completed")]
    data = {"device_traces": [history], "segments": [{"device": 0, "address": gibi, "stream": 0, "blocks": blocks}]}
    assert replayed_peak(tmp_path, data) == 9 * gibi


def test_a_real_history_that_lost_its_start_keeps_the_later_peak(tmp_path):
    data = pickle.loads(RECORDED.read_bytes())
    events, live, totals = data["device_traces"][0], 0, []
    for each in events:
        live += {"alloc": 1, "free_requested": -1}.get(each["action"], 0) * each["size"]
        totals.append(live)
    for start in range(1, len(events) - 60, 23):
        assert replayed_peak(tmp_path, data | {"device_traces": [events[start:]]}) == max(totals[start - 1 :])


def test_code_in_the_file_is_not_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(snapshot.SnapshotError, match="mkdir"):
        convert(tmp_path, {"device_traces": [[Maker()]]})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a 100\n", "not a pickle"),
        (b"\x80\x04}r\xff\xff\xff\x7f.", "LONG_BINPUT is out of range"),
        ([1], "device_traces"),
        ({"device_traces": [], "segments": [{"address": 1, "blocks": [{}]}]}, r'segments\[0\] has no "state"'),
        ({"device_traces": [[]]}, "_record_memory_history"),
        ({"device_traces": [[event("alloc", 1, "8\nf 0")]]}, r'\[0\]\[0\] needs a whole number "size"'),
        ({"device_traces": [[{}] * 20_000] * 20_000}, "limit"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, data, message):
    with pytest.raises(snapshot.SnapshotError, match=message):
        convert(tmp_path, data)


def test_random_damage_is_read_or_reported(tmp_path):
    clean = pickle.dumps({"device_traces": [[event(a, n) for n in range(5) for a in ("alloc", "free_requested")]]})
    generator = random.Random(1)
    outcomes = set()
    for _ in range(1500):
        data = bytearray(clean)
        data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            outcomes.add(convert(tmp_path, bytes(data)).allocations > 0)
        except snapshot.SnapshotError:
            outcomes.add(False)
    assert outcomes == {True, False}
