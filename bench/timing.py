"""Whole processes, timed in turn so that drift favours neither."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

REPOSITORY = Path(__file__).parents[1]
FLOPGATE = str(REPOSITORY / "target/release/flopgate")
#: The command that the wheel installs.
WHEEL = [sys.executable, "-m", "flopgate"]

Command = Sequence[str | Path]


@dataclass
class Result:
    work: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    peak_bytes: int | None = None

    def row(self) -> str:
        peer = ["", ""]
        if self.peer_seconds is not None:
            peer = [_duration(self.peer_seconds), f"{self.peer_seconds / self.seconds:.2f}×"]
        memory = "" if self.peak_bytes is None else f"{self.peak_bytes / 1e6:.0f} MB"
        return f"| {' | '.join([self.work, _duration(self.seconds), self.peer, *peer, memory])} |"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def _once(command: Command) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    seconds = time.perf_counter() - start
    # A missed gate still did all the work. Any other failure would look fast.
    if done.returncode not in ((0, 1) if "flopgate" in map(os.path.basename, command) else (0,)):
        raise SystemExit(f"{command} ended with {done.returncode}: {done.stderr.decode()[-2000:]}")
    return seconds


def _peak_bytes(command: Command) -> int:
    """The process's resident peak, sampled while it lives. `ru_maxrss` would include this one's."""
    process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM:"))])
        time.sleep(0.001)
    return peak


def race(work: str, ours: Command, peer: str = "", theirs: Command = (), rounds: int = 5) -> Result:
    """The median times of both commands, after one of ours has warmed the page cache."""
    peak = _peak_bytes(ours)
    times = [(_once(ours), _once(theirs) if theirs else 0) for _ in range(rounds)]
    own, others = map(median, zip(*times, strict=True))
    return Result(work, own, peer, others or None, peak if own > 0.05 else None)
