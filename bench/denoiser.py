"""The CPU denoiser against diffusers: float32, seeded weights, and the two engines taking turns."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .timing import FLOPGATE, REPOSITORY, Result

#: Hidden width, heads, head size, MLP width, and the request's width, height and text tokens.
SHAPES = [
    (256, 4, 64, 704, 384, 288, 116),
    (512, 8, 64, 1408, 512, 384, 88),
    (768, 8, 128, 2048, 896, 768, 64),
]


def _flopgate(*arguments: str | Path) -> Any:
    command: list[str | Path] = [FLOPGATE, "--format", "json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(done.stderr + done.stdout)
    return json.loads(done.stdout)


def _race(work: str, job: list[str], peer: str, change: list[str], folder: Path) -> Result:
    result = _flopgate("run", *job, *change, "--stage", "denoise", "--runs", "5", "--output", folder)
    return Result(work, result["baseline"]["median_seconds"], peer, result["candidate"]["median_seconds"])


def run(scratch: Path) -> Iterator[Result]:
    diffusers = scratch / "diffusers.toml"
    diffusers.write_text(f"command = {json.dumps([sys.executable, str(REPOSITORY / 'examples/h3.py')])}")
    small = _flopgate("count", "--model", "small")["architecture"]
    for hidden, heads, head_size, mlp, width, height, text in SHAPES:
        model = scratch / f"{hidden}.json"
        sizes = {"hidden_size": hidden, "num_attention_heads": heads, "attention_head_dim": head_size}
        model.write_text(json.dumps(small | sizes | {"ffn_hidden_size": mlp}))
        steps = 2 if hidden > 512 else 5
        job = [
            "--model",
            str(model),
            *f"--steps {steps} --width {width} --height {height} --text-tokens {text}".split(),
        ]
        work = f"Denoise, {_flopgate('count', *job)['used_length']:,} rows of {hidden}"
        other = ["--versus", str(diffusers), "--allow", "hardware,declaration,config.device"]
        yield _race(work, job, "diffusers", other, scratch / f"{hidden}-diffusers")
        alone = ["--tp", "2", "--versus", "tp=1", "--allow", "parallelism"]
        yield _race(f"{work}, TP2", job, "flopgate at TP1", alone, scratch / f"{hidden}-tp")
