"""`evaluate` and `campaign`, on the synthetic TP4 record with upstream's published totals."""

import os
import shutil
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

from .timing import FLOPGATE, REPOSITORY, WHEEL, Result, race

ONLY_LOAD = "import json, sys\nfor name in sys.argv[1:]: json.load(open(name))"
DIRECTORIES = 1000


def _unpack(name: str, scratch: Path) -> Path:
    with tarfile.open(REPOSITORY / f"fixtures/records/{name}.tar.gz") as archive:
        archive.extractall(scratch / name, filter="data")
    return scratch / name


def evaluate(scratch: Path) -> Iterator[Result]:
    for name, kind in (("fa", "4 dense steps"), ("cached", "8 cached steps")):
        record = _unpack(name, scratch)
        load = [sys.executable, "-c", ONLY_LOAD, *map(str, record.glob("*/run.json"))]
        for interface, command in (("", [FLOPGATE]), (", from the wheel", WHEEL)):
            work, ours = f"`evaluate`, TP4, {kind}{interface}", [*command, "evaluate", str(record)]
            yield race(work, ours, "Python, only loading the run.json files", load, rounds=40)


def campaign(scratch: Path) -> Iterator[Result]:
    record = _unpack("fa", scratch)
    for number in range(DIRECTORIES):
        shutil.copytree(record, scratch / "all" / str(number), copy_function=os.link)
    tables = ["--csv", str(scratch / "table.csv"), "--parquet", str(scratch / "table.parquet")]
    ours = [FLOPGATE, "campaign", str(scratch / "all"), *tables]
    load = [sys.executable, "-c", ONLY_LOAD, *map(str, scratch.glob("all/*/*/run.json"))]
    work = f"`campaign`, {DIRECTORIES:,} such directories"
    yield race(work, ours, "Python, only loading the run.json files", load, rounds=3)
