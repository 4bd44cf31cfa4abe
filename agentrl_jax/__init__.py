"""Multi-turn, tool-using reinforcement learning for LLM agents in JAX.

The public interface is the `agentrl` command and the `__all__` of `estimators`, `envs`,
`testing` and `client`. Everything else is private and may change.

Axis letters, used in every shape comment:

    B  trees in a batch          N  node slots of a tree      T  tokens of a tree
    R  rows (one per leaf)       W  width of a row            L  tokens of a packed sequence
    S  slots of a sampler call   C  tokens per slot           M  entries of a page table
    D  hidden size               V  vocabulary                E  size of an attention head
    K  key-value heads           G  query heads per key-value head
"""

__version__ = "0.1.0"
