import json
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def flopgate(tmp_path):
    """Runs the command in a scratch folder, checks its exit code, and returns its JSON or its errors."""

    def run(code, line, *worker):
        command = [sys.executable, "-m", "flopgate", "--format", "json", *line.split()]
        command += ["--", sys.executable, *map(str, worker)] if worker else []
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done.stderr[-3000:] + done.stdout[:3000]
        return json.loads(done.stdout) if done.stdout else done.stderr

    return run


@pytest.fixture
def examples():
    return REPOSITORY / "examples"
