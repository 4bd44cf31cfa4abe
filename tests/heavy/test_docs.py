"""Runs the quick start, then the notebook and the `sh` and `python` blocks of the docs.

The blocks of one language on one page run as one script. `bash` and `py` blocks need data or
hardware, so only their flags and their syntax are checked.
"""

import ast
import importlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import agentrl_jax
from agentrl_jax.cli import process
from tests.test_manual import CHECKOUT, PAGES

NOTEBOOK = CHECKOUT / "docs/tutorial/notebook.ipynb"


def blocks(language):
    scripts = []
    for page in PAGES:
        found = re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        if found:
            scripts.append(pytest.param("\n".join(found), id=str(page.relative_to(CHECKOUT))))
    return scripts


def environment():
    """The examples find this Python first, and share the command's compiled programs."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"JAX_COMPILATION_CACHE_DIR": process.own_cache()} | os.environ | {"PATH": path}


def run(folder, *command):
    options = {"cwd": folder, "env": environment(), "stdout": subprocess.PIPE}
    return subprocess.run(command, check=True, **options).stdout


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """A folder like the checkout after `make quickstart`, and that command's result."""
    folder = tmp_path_factory.mktemp("docs")
    for name in ("experiments", "tpu_scripts"):
        (folder / name).symlink_to(CHECKOUT / name)
    return folder, json.loads(run(folder, "agentrl", "quickstart").splitlines()[-1])


def test_the_quick_start_improves_its_model_and_exports_both(workplace):
    folder, result = workplace
    # The lowest score that we have seen is 0.84. Another CPU samples other episodes, so we allow
    # the two standard errors of 512 questions.
    assert 0.2 < result["em_before"] < 0.45
    assert result["em_after"] >= 0.84 - 0.033
    for name in ("warm_start", "export"):
        assert (folder / "out/quickstart" / name / "model.safetensors").exists()
    assert 'id="trees"' in Path(result["report"]).read_text()


@pytest.mark.parametrize("code", blocks("sh"))
def test_shell_examples_run(code, workplace):
    assert run(workplace[0], "bash", "-euo", "pipefail", "-c", code)


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, workplace):
    run(workplace[0], sys.executable, "-c", code)


def test_the_notebook_runs_and_draws_its_trees(workplace):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells), "Commit it without its outputs."
    folder = workplace[0] / "docs/tutorial"  # Jupyter starts a notebook in its own folder.
    folder.mkdir(parents=True)
    nbclient.NotebookClient(notebook).execute(cwd=str(folder), env=environment())

    shown = [output.get("data", {}) for cell in cells for output in cell.outputs]
    drawn = [data["text/plain"] for data in shown if "text/html" in data]
    assert [text.partition("(")[0] for text in drawn] == ["Batch", "Rollout"]


@pytest.mark.parametrize("code", blocks("bash"))
def test_other_examples_use_real_flags_and_targets(code, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    for command, rest in re.findall(r"agentrl (\w+) ([^>\n]*)", code.replace("\\\n", "")):
        words = shlex.split(rest.replace("=@", "="), comments=True)  # The files do not exist.
        arguments = [word for word in words if "$" not in word]
        importlib.import_module(f"agentrl_jax.cli.{command}").FLAGS.parse(arguments)
    for target in re.findall(r"^make ([\w-]+)", code, re.M):
        assert f"\n{target}:" in (CHECKOUT / "Makefile").read_text()


@pytest.mark.parametrize("code", blocks("py"))
def test_other_python_examples_use_public_names(code):
    ast.parse(code)
    assert set(re.findall(r"\barl\.(\w+)", code)) <= set(agentrl_jax.__all__)
