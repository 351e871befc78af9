"""`quality` on a moving test pattern against a noisy copy of it."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .timing import FLOPGATE, REPOSITORY, Result, race

SIZES = [(1344, 768, 124), (832, 480, 81)]


def _ffmpeg(*arguments: str | Path) -> bytes:
    return subprocess.run(
        ["ffmpeg", "-v", "error", "-y", *arguments], check=True, stdout=subprocess.PIPE
    ).stdout


def _make_clips(scratch: Path, width: int, height: int, frames: int) -> None:
    for name, seed in (("a", 1), ("b", 2)):
        pattern = f"testsrc2=size={width}x{height}:rate=24,noise=alls=4:allf=t:all_seed={seed}"
        clip = scratch / f"{name}.mp4"
        _ffmpeg("-f", "lavfi", "-i", pattern, "-frames:v", str(frames), "-pix_fmt", "yuv420p", clip)
        _ffmpeg("-i", clip, clip.with_suffix(".y4m"))
        rgb = np.frombuffer(_ffmpeg("-i", clip, "-pix_fmt", "rgb24", "-f", "rawvideo", "-"), np.uint8)
        np.save(clip.with_suffix(".npy"), rgb.reshape(frames, height, width, 3))


def run(scratch: Path) -> Iterator[Result]:
    for width, height, frames in SIZES:
        _make_clips(scratch, width, height, frames)
        size = f"{frames} frames of {width}×{height}"
        arrays = [scratch / "a.npy", scratch / "b.npy"]
        opencv: list[str | Path] = [sys.executable, REPOSITORY / "bench/opencv_ssim.py", *arrays]
        yield race(
            f"Gaussian SSIM and PSNR, RGB, {size}", [FLOPGATE, "quality", *arrays], "OpenCV", opencv, 3
        )
        for kind, suffix in (("Y4M", "y4m"), ("H.264", "mp4")):
            a, b = scratch / f"a.{suffix}", scratch / f"b.{suffix}"
            graph = "[0]split[a][b];[1]split[c][d];[a][c]ssim;[b][d]psnr"
            ffmpeg = ["ffmpeg", "-nostdin", "-i", str(a), "-i", str(b), "-lavfi", graph, "-f", "null", "-"]
            ours: list[str | Path] = [FLOPGATE, "quality", a, b, "--ssim", "ffmpeg"]
            yield race(f"ffmpeg's SSIM and PSNR, {kind}, {size}", ours, "ffmpeg", ffmpeg, 9)
