"""The commands in the manual run as shown, and each command's JSON fits its schema."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.fixture
def shell(tmp_path):
    """Runs a line beside the examples and the fixtures, with this package as `flopgate`."""
    for name in ("examples", "fixtures"):
        (tmp_path / name).symlink_to(REPOSITORY / name)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(line, code=0):
        script = f'flopgate() {{ python -m flopgate "$@"; }}\n{line}'
        done = subprocess.run(
            ["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == code, f"{line}\n{done.stderr[-2000:]}{done.stdout[:2000]}"
        return done.stdout

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_as_shown_and_its_links_lead_somewhere(page, shell, tmp_path):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if named := re.match(r"# (\S+\.\w+)\n", block):
            (tmp_path / named[1]).write_text(block[named.end() :])
        elif language == "python":
            exec(block, {})
        elif language == "sh":
            for line in block.splitlines():
                shell(line, int(stated[1]) if (stated := re.search(r"# exit (\d)", line)) else 0)
        elif language == "shell":
            for line in re.findall(r"^flopgate run (.*)", block, re.MULTILINE):
                shell(f"flopgate run --validate-only {line}")


def test_files_and_results_fit_their_schemas(shell, tmp_path):
    def check(name, content):
        jsonschema.validate(
            json.loads(content), json.loads((REPOSITORY / f"schemas/json/{name}.json").read_text())
        )

    shell("flopgate run --steps 3 --width 64 --height 64 --with-capture --output m")
    for name, file in (
        ("run", "run-1/run"),
        ("contract-record", "contract"),
        ("media-health", "run-1/quality"),
    ):
        check(name, (tmp_path / f"m/{file}.json").read_text())
    lines = [
        "evaluate m --policy valid",
        "count",
        "audit m",
        "quality m/capture m/capture",
        "inspect m/capture",
    ]
    for line in [*lines, "compare m m", "profile fixtures/traces/h3-h100-flash.json.gz", "campaign m"]:
        check(line.split()[0], shell(f"flopgate {line} --format json"))
