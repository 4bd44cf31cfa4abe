"""Runs the quick start, then the `sh` and `python` blocks of the docs.

`bash` blocks need data or hardware, so only their flags are checked.
"""

import importlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])


def blocks(language):
    found = {
        page: re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S) for page in PAGES
    }
    return [pytest.param("\n".join(code), id=page.name) for page, code in found.items() if code]


def run(folder, *command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "stdout": subprocess.PIPE}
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
    assert 0 < result["em_before"] < result["em_after"]
    for name in ("warm_start", "export"):
        assert (folder / "out/quickstart" / name / "model.safetensors").exists()
    assert 'id="trees"' in Path(result["report"]).read_text()


@pytest.mark.parametrize("code", blocks("sh"))
def test_shell_examples_run(code, workplace):
    assert run(workplace[0], "bash", "-euo", "pipefail", "-c", code)


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, workplace):
    run(workplace[0], sys.executable, "-c", code)


@pytest.mark.parametrize("code", blocks("bash"))
def test_other_examples_use_real_flags_and_targets(code, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    for command, rest in re.findall(r"agentrl (\w+) ([^>\n]*)", code.replace("\\\n", "")):
        words = shlex.split(rest.replace("=@", "="), comments=True)  # The files do not exist.
        arguments = [word for word in words if "$" not in word]
        importlib.import_module(f"agentrl_jax.cli.{command}").FLAGS.parse(arguments)
    for target in re.findall(r"^make ([\w-]+)", code, re.M):
        assert f"\n{target}:" in (CHECKOUT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
