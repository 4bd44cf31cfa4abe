"""What a wrong setting is told."""

import pytest

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import refuse_unknown
from agentrl_jax.training.options import RunOptions


@pytest.mark.parametrize(
    ("given", "known"), [("learning_rate", "critic_learning_rate"), ("hosts", "loss")]
)
def test_a_setting_that_means_something_else_is_not_suggested(given, known):
    with pytest.raises(UsageError, match=f"no setting `{given}`.$"):
        refuse_unknown([given], [known], "preset")


def test_a_number_in_quotes_is_called_text():
    with pytest.raises(UsageError, match="`steps=3`: it must be a whole number, not text"):
        RunOptions(steps="3")
