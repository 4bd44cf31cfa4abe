from xml.etree import ElementTree

from agentrl_jax.runs.drawing import draw_tree, tree_html
from tests.made_up_runs import MARKUP, tree


def without_credit():
    described = tree() | {"question": "", "answers": []}
    for node in described["nodes"]:
        node.update(value=None, advantage=None)
    return described


def test_html_nests_turns_and_folds_what_was_not_sampled():
    _title, _prompt, turns = ElementTree.fromstring(tree_html(tree()))
    search, (right, wrong), _at_once = turns
    _facts, sampled, observation = search
    assert "<search>" in sampled.text
    assert observation.tag == "details"
    assert right.find("div/b").text == "reward 1"
    assert "rgba(0,114,178," in right.get("style")
    assert "rgba(213,94,0," in wrong.get("style")


def test_html_escapes_every_text():
    described = tree(MARKUP) | {"question": MARKUP, "answers": [MARKUP]}
    for node in described["nodes"]:
        node["parts"].append({"sampled": False, "text": MARKUP})
        node["end"] = MARKUP
    drawing = ElementTree.fromstring(tree_html(described))
    assert {element.tag for element in drawing.iter()} == {"div", "details", "summary", "i", "b"}
    assert MARKUP in "".join(drawing.itertext())


def test_a_tree_without_credit_or_question_is_drawn():
    lines = draw_tree(without_credit()).splitlines()
    assert lines[0] == "(prompt)"
    assert [line[:6] for line in lines[1:]] == ["|- H 0", "|  |- ", "|  `- ", "`- H 1"]
    assert " A " not in "".join(lines)
    assert "advantage" not in tree_html(without_credit())
