"""experiments/scores.py, and the files that it has written."""

from pathlib import Path

import pytest

from experiments import scores
from tests.made_up_runs import write_study

CHECKOUT = Path(__file__).parents[1]


def test_a_saved_study_gives_its_table_without_the_runs(tmp_path):
    study = write_study(
        tmp_path / "study", {"a": [1, 2], "b": [2, 4], "start": [0, 0]}, questions=4
    )
    scores.save(str(study.path), tmp_path / "scores.csv")
    assert "b,0,,3,300,6.0,yynn\n" in (tmp_path / "scores.csv").read_text()
    # The gaps are 25 and 50 by seed, and 0, 50, 50 and 50 by task. Both standard errors are 12.5,
    # and t is 12.706 and 3.182.
    _, _, b, start = scores.table(tmp_path / "scores.csv").cells()
    assert b[:6] == ["b", "75.0", "35.4", "+37.5", "-121.3 to +196.3", "-2.3 to +77.3"]
    assert b[7:] == ["3", "300", "6"] and start[7:] == ["", "", ""]


@pytest.mark.parametrize("study", ["trees", "two_hops"])
def test_the_measurements_show_the_saved_scores(study):
    page = (CHECKOUT / "docs/measurements.md").read_text()
    assert scores.table(CHECKOUT / f"experiments/{study}/scores.csv").as_markdown() in page
