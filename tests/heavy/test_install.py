"""The package works when installed outside the checkout. It installs what is committed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quick_start_runs_from(source, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE}
        return subprocess.run(command, check=True, **options).stdout

    package = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "-q", CHECKOUT, "clone")
        run(sys.executable, "-m", "build", "--outdir=dist", "clone")
        (package,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run(tmp_path / "venv/bin/pip", "install", "-q", package)
    result = json.loads(run(tmp_path / "venv/bin/agentrl", "quickstart").splitlines()[-1])
    assert result["em_after"] > result["em_before"]
    assert (tmp_path / "out/quickstart/export/model.safetensors").exists()
