"""The report in headless Chromium. Screenshots go to out/screenshots."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.commands import agentrl
from tests.made_up_runs import MARKUP, tree, write_run

SCREENSHOTS = Path(__file__).parents[2] / "out/screenshots"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def open_report(tmp_path, request):
    """Afterwards, it checks that the page raised no error and asked for no other file."""
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "Put chromium on the path, or set CHROMIUM."
    output, trouble, requests = tmp_path / "out.html", [], []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1300, "height": 900}, offline=True)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda request: requests.append(request.url))

        def open_(*runs):
            agentrl("report", *(str(run.path) for run in runs), output=output)
            page.goto(output.as_uri())
            return page

        yield open_
        page.screenshot(path=SCREENSHOTS / f"{request.node.name}.png", full_page=True)
        browser.close()
    assert not trouble and requests == [output.as_uri()]


def test_a_tree_is_drawn_and_a_click_shows_the_path(open_report, tmp_path):
    (run := write_run(tmp_path / "run", [{}])).add_trees(1, [tree()])
    page = open_report(run)
    assert page.locator(".branch").all_text_contents() == ["H 1.00", "H 0.40"]
    assert page.locator(".reward").all_text_contents() == ["R 1", "R 0", "R -1"]

    def colour(node):
        fill = page.locator(f'[data-id="{node}"] rect').evaluate("x => getComputedStyle(x).fill")
        return [int(channel) for channel in re.findall(r"\d+", fill)]

    blueness = [colour(node)[2] - colour(node)[0] for node in (4, 3, 0, 1, 2)]
    assert blueness == sorted(set(blueness)) and blueness[2] == 0
    page.click('[data-id="3"]')
    trained, untrained = (page.locator(f"#transcript .{x}") for x in ("trained", "untrained"))
    assert trained.all_text_contents() == ["<search>Peru</search>", "<answer>Cusco</answer>"]
    assert untrained.all_text_contents() == ["Capital?", "<result>Lima</result>"]
    background = "x => getComputedStyle(x).backgroundColor"
    assert trained.first.evaluate(background) != untrained.first.evaluate(background)
    page.press('[data-id="4"]', "Enter")
    assert trained.all_text_contents() == ["Quito"]


def test_markup_from_a_model_or_tool_is_shown_as_text(open_report, tmp_path):
    (run := write_run(tmp_path / "run", [{}])).add_trees(1, [tree(MARKUP)])
    page = open_report(run)
    assert page.inner_text("#transcript").count(MARKUP) == 2
    assert MARKUP in page.inner_text("#question")
    assert not page.locator("img, b").count() and not page.evaluate("window.ran")


def test_seeds_have_a_band_and_the_axis_arms_and_trees_can_be_chosen(open_report, tmp_path):
    runs = []
    for name, seed in ("a", 0), ("a", 1), ("b", 0):
        records = [{"reward": seed + step / 1e4, "tool_failures": seed} for step in range(10_000)]
        runs.append(write_run(tmp_path / f"{name}_seed{seed}", records, seed, method=name))
        for step in (1, 10_000):
            runs[-1].add_trees(step, [tree(f"{name}{seed} at {step}")])
    page = open_report(*runs)
    assert "a, seed 1: Failing tools: 10,000 calls" in page.inner_text("#warnings")
    reward = page.locator('svg[aria-label="Reward"]:visible')
    assert reward.locator("polygon").count() == 1 and "8k" in reward.text_content()
    page.select_option("#axis", "Sampled tokens")
    assert "800k" in reward.text_content() and reward.locator("polyline:visible").count() == 2
    page.uncheck('.arm input[value="0"]')
    assert reward.locator("polyline:visible").count() == 1
    page.select_option("#run", "a, seed 1")
    page.select_option("#step", "1")
    assert page.inner_text("#question").endswith("(answer: a1 at 1)")
