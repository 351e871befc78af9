"""`profile` on a real H100 trace, repeated in time until it fills a gigabyte."""

import gzip
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from .timing import FLOPGATE, REPOSITORY, Result, race

SIZES = [100_000_000, 1_000_000_000]


def _repeat(into: Path, size: int) -> None:
    events = json.loads(gzip.decompress((REPOSITORY / "fixtures/traces/h3-h100-flash.json.gz").read_bytes()))
    events = [event for event in events["traceEvents"] if event.get("ph") == "X"]
    # Each event is written once, with a gap where its time goes.
    forms = [(json.dumps(event | {"ts": "TIME"}).split('"TIME"'), event["ts"]) for event in events]
    with into.open("w") as file:
        file.write('{"traceEvents": [\n')
        microseconds = 0
        while file.tell() < size:
            file.write("".join(f"{head}{at + microseconds:.3f}{tail},\n" for (head, tail), at in forms))
            microseconds += 1_000_000
        file.write("{}]}")


def run(scratch: Path) -> Iterator[Result]:
    trace = scratch / "trace.json"
    for size in SIZES:
        _repeat(trace, size)
        load = [sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))", str(trace)]
        work = f"`profile`, a trace of {size / 1e6:,.0f} MB"
        yield race(work, [FLOPGATE, "profile", str(trace)], "Python's json.load", load, rounds=3)
