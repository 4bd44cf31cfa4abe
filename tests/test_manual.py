"""The checks of the manual that run no example. `tests/heavy/test_docs.py` runs those."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from agentrl_jax.cli import help as help_text
from agentrl_jax.cli import train
from agentrl_jax.cli.main import main
from docs import generate

CHECKOUT = Path(__file__).parents[1]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def links(page):
    """The file and the anchor of each link that stays within the checkout."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in generate.pages().items() if path.read_text() != text]
    assert not stale, "Run `make docs`."


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in links(page):
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{page.name}: {file.name}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = {file for file, _ in links(CHECKOUT / "README.md")}
    assert not {page.resolve() for page in CHECKOUT.glob("docs/**/*.md")} - listed


def test_help_has_each_flag_once_under_a_heading_with_the_common_ones_first(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = capsys.readouterr().out
    flags = re.findall(r"^  --(\w+)", text, re.M)
    assert sorted(flags) == sorted(train.FLAGS.defaults)
    assert flags[:2] == ["model", "env"]
    assert text.index("Common flags:") < text.index("  --method") < text.index("Optimiser:")
    assert help_text.FURTHER not in text, "A group of `train` has no heading."
    assert max(map(len, text.splitlines())) <= 80


def test_another_commands_advice_names_the_flags_of_train():
    """In a process of its own, since this one has imported `train`."""
    run = CHECKOUT / "tests/release/files/full"
    command = [sys.executable, "-m", "agentrl_jax", "export", f"--model={run}", "--best=em"]
    result = subprocess.run([*command, "--output=unused"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "--eval_every" in result.stderr
