"""`python -m agentrl_jax` is the `agentrl` command."""

from agentrl_jax.cli.main import main

main()
