"""The environment `sql`: its tool, its reward and its generated tasks."""

import re
import sqlite3
import types

import pytest

import agentrl_jax as arl
from agentrl_jax.envs import Task, ToolError
from agentrl_jax.envs.builtin import sql as agent
from agentrl_jax.tools import sqlite

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.fixture
def task(tmp_path):
    database = tmp_path / "a shop?.sqlite"
    rows = "INSERT INTO teas VALUES ('green', 3), ('black', 3), ('white', 8)"
    sqlite3.connect(database).executescript(f"CREATE TABLE teas (name, price); {rows}")
    return Task("Prices?", columns={"database": str(database), "sql": "SELECT price FROM teas"})


@pytest.mark.parametrize(
    ("answer", "reward", "valid"),
    [
        ("SELECT price FROM teas ORDER BY price DESC", 1, 1),
        ("```sql\nSELECT price FROM teas;\n```", 1, 1),
        ("SELECT DISTINCT price FROM teas", 0, 1),
        ("SELECT CAST(x'ff' AS TEXT)", 0, 1),
        ("SELECT cost FROM teas", 0, 0),
        ("-- nothing", 0, 0),
        (None, 0, 0),
    ],
)
def test_the_reward_compares_rows_in_any_order(task, answer, reward, valid):
    parts = agent.reward(task, types.SimpleNamespace(answer=answer))
    assert parts == {"reward": reward, "valid": valid}


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT cost FROM teas", "no such column: cost"),
        ("DELETE FROM teas", "not authorized"),
        ("ATTACH 'other.sqlite' AS other", "not authorized"),
        ("VACUUM INTO 'copy.sqlite'", "authoriz"),
        ("SELECT 1; SELECT 2", "one statement"),
        ("SELECT '\0'", "null character"),
        ("SELECT zeroblob(2000000)", "too big"),
        (ENDLESS + "SELECT i FROM n", "over 10000 rows"),
        (ENDLESS + "SELECT zeroblob(900000) FROM n", "result is too big"),
    ],
)
def test_the_model_sees_why_its_query_is_refused(task, sql, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ToolError, match=message):
        agent.query(task, sql)
    assert agent.query(task, "SELECT COUNT(*) FROM teas") == [(3,)]
    assert len(list(tmp_path.iterdir())) == 1


def test_an_endless_query_is_stopped(task, monkeypatch):
    monkeypatch.setattr(sqlite, "SECONDS", 0)
    with pytest.raises(ToolError, match="interrupted"):
        agent.query(task, ENDLESS + "SELECT COUNT(*) FROM n")


def test_a_damaged_database_is_not_the_models_fault(task):
    with open(task.columns["database"], "r+b") as file:
        file.write(b"no database at all")
    with pytest.raises(sqlite3.DatabaseError, match="not a database"):
        agent.query(task, "SELECT price FROM teas")


def test_generated_tasks_pay_an_equivalent_query_and_no_constant():
    env = arl.make_env("sql")
    tasks = arl.load_tasks(env).batch(1, size=200)
    assert len({task.source for task in tasks}) == 7
    for task in tasks:
        rows = [f"({', '.join(map(repr, row))})" for row in agent.query(task, task.columns["sql"])]
        answers = f"SELECT * FROM ({task.columns['sql']})", f"VALUES {', '.join(rows)}"
        scores = [agent.reward(task, types.SimpleNamespace(answer=x)) for x in answers]
        assert scores == [{"reward": 1, "valid": 1}, {"reward": 0, "valid": 1}]
    with pytest.raises(ToolError, match="not authorized"):
        agent.query(tasks[0], "CREATE TABLE more (x)")
    assert arl.testing.check_environment(env, tasks[:2]) == [1, 1]


def test_no_held_out_query_is_one_of_training_with_other_values():
    def skeletons(tasks):
        return {re.sub(r"'\w+'|\d\d", "?", task.columns["sql"]) for task in tasks}

    tasks = arl.load_tasks(arl.make_env("sql", themes=1), limit=200)
    training, held_out = skeletons(tasks.batch(1, size=200)), skeletons(tasks.all())
    assert len(held_out) > 10 and len(training) > 40 and not training & held_out
