"""A toy tokenizer, models and environment, shared by the tests."""

import functools
import json
import tempfile
import zlib
from pathlib import Path

import jax
import numpy as np
import tokenizers

from agentrl_jax.agents.demonstrations import begin
from agentrl_jax.agents.program import TRAINING, RunJobs, Sampled
from agentrl_jax.agents.rules import Limits, Rules
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment
from agentrl_jax.models import huggingface, naming, tensors
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import param_shapes
from agentrl_jax.models.model import Model
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.rollout.engine import Engine, step_key
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.rollout.together import grow_together
from agentrl_jax.text.chat import Chat
from agentrl_jax.text.protocols import ToolSchema
from agentrl_jax.text.tokenizer import load_tokenizer
from agentrl_jax.tools.executor import Executor
from agentrl_jax.tools.tool import Tool
from agentrl_jax.tree.tree import Node, Tree

CONFIG = ModelConfig(
    vocab_size=288,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    max_position_embeddings=128,
)
END, OTHER_END = "<|im_end|>", "<|stop|>"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
WORDS = ["<search>", "</search>", " <result>\n", "\n</result>", "</", "sea", "rch", ">\n", "Doc"]
ANY = None  # In `scripted`, every token that has no entry of its own.


def write_text_files(folder):
    """Bytes, the merge a + b, and some whole words. Like many tokenizers, it adds BOS if asked."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {text: i for i, text in enumerate([*alphabet, "ab"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<bos>", "<|im_start|>", END, OTHER_END])
    tokenizer.add_tokens([*WORDS, "user", "assistant", "<action>", "</action>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", tokenizer.token_to_id("<bos>"))]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<bos>", "eos_token": END, "pad_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_folder(folder, config=CONFIG, params=None):
    folder.mkdir(exist_ok=True)
    write_text_files(folder)
    for name, text in huggingface.config_files(config, chat().token_ids, "float32").items():
        (folder / name).write_text(text)
    tensors.write(folder, naming.named(params or searcher(), config), "float32")
    return folder


@functools.cache
def chat():
    with tempfile.TemporaryDirectory() as folder:
        write_text_files(Path(folder))
        tokenizer = load_tokenizer(Path(folder))
    ends = [tokenizer.special[END], tokenizer.special[OTHER_END]]
    return Chat(tokenizer, TEMPLATE, ends, {"bos_token": "<bos>"})


def ids(*words):
    """One token per word."""
    tokens = [chat().tokenizer.encode(word, special=True) for word in words]
    assert all(len(token) == 1 for token in tokens), words
    return [token for (token,) in tokens]


def text(tokens):
    return chat().tokenizer.decode(list(map(int, tokens)), special=True)


def random_params(seed=0, config=CONFIG):
    """Weights large enough that attention and positions matter."""
    rng = np.random.default_rng(seed)

    def draw(path, shape):
        is_norm = "norm" in path[-1].key or "scal" in path[-1].key
        return (is_norm + rng.normal(0, 0.2, shape.shape)).astype(np.float32)

    return jax.tree_util.tree_map_with_path(draw, param_shapes(config))


def scripted(follows, noise=0.0, config=CONFIG):
    """A model that samples, after each word, one of `follows[word]`.

    With `noise`, the whole context shifts the odds among those.
    """
    params = random_params(0, config)
    params["embed_tokens"][:] = np.eye(CONFIG.hidden_size)[list(follows).index(ANY)]
    params["lm_head"][:], params["norm"][:] = 0, 1
    for i, (word, options) in enumerate(follows.items()):
        if word is not ANY:
            params["embed_tokens"][ids(word)] = np.eye(CONFIG.hidden_size)[i]
        params["lm_head"][ids(*options), i] = 5
    for stack in config.stacks:
        for name in params[stack].keys() & {"o_proj", "out_proj", "down_proj", "experts_down"}:
            params[stack][name] *= noise
    return params


def searcher(config=CONFIG):
    """Searches a random number of times, for random words, and then ends."""
    letters = ["x", "y", "z"]
    follows = dict.fromkeys(letters, (*letters, "</search>"))
    start = {ANY: ["<search>", "a", "b"], "<search>": letters, "a": ["<search>", "b"]}
    return scripted(follows | start | {"b": ["<search>", END]}, noise=0.01, config=config)


def rambler(config):
    """Searches until it is stopped, for long queries. The context shifts its odds a good deal."""
    letters = ["x", "y", "z", "u", "v"]
    follows = dict.fromkeys(letters, (*letters, "</search>"))
    return scripted(follows | {ANY: ["<search>"], "<search>": letters}, noise=0.04, config=config)


def echo(query):
    return query * (zlib.crc32(query.encode()) % 4 + 1)


def hashed(response):
    return zlib.crc32(response.encode()) % 3 / 2


def toy_env(search=echo, protocol="tags", scorer=hashed, **changes):
    """`search` takes a query, and `scorer` the policy's text. The prompt is the bare question."""
    parameters = {"properties": {"query": {"type": "string"}}, "required": ["query"]}
    tool = Tool(ToolSchema("search", "", parameters), lambda task, call: search(**call))
    reward = scorer and (lambda task, episode: scorer("\n".join(episode.texts("assistant"))))
    given = {"tools": [tool], "reward": reward, "system_prompt": ""} | changes
    return Environment(protocol=protocol, **given)


def task(number=0):
    return Task("q" * (1 + 7 * number % 23), ("gold",), "toy")


def rules(env=None, context=CONFIG.max_position_embeddings, **limits):
    limits = {"max_turns": 3, "max_prompt_tokens": 64} | limits
    return Rules(env or toy_env(), chat(), Limits(**limits), context)


def replicas(mesh=1, kernels=None):
    """`mesh` is the text of a mesh, or a number of replicas. `kernels` are interpreted."""
    parsed = MeshReplicas.parse(f"data={mesh}" if isinstance(mesh, int) else mesh)
    return MeshReplicas(parsed.mesh, Chip("cpu", 2**31, kernels, interpret=True))


def model(params=None, config=CONFIG, devices=None):
    """A `Model` with the toy tokenizer. Unless others are given, its weights are the searcher's."""
    return Model(
        config=config,
        chat=chat(),
        dtype="float32",
        replicas=devices or replicas(),
        read_params=lambda replicas: params or searcher(config),
    )


def engine(*, devices, config=CONFIG, growth=None, using=None, sampling=None, **options):
    return Engine(
        model(config=config, devices=devices),
        using or rules(),
        growth or Growth(),
        sampling or Sampling(),
        EngineOptions(**{"decode_slots": 16} | options),
        most_trees=8,
    )


def grow(params, *, trees=1, devices=None, **options):
    """Rollouts and counts from a fresh engine."""
    devices = devices or replicas()
    tasks = [task(i) for i in range(trees)]
    grower = engine(devices=devices, **options)
    return grow_together(grower, devices.share(params), tasks, step_key(0, 1), TRAINING)


def path(tree, leaf, field="tokens"):
    """A field of the tree's buffer, from the start of the prompt to the end of `leaf`."""
    return np.concatenate([getattr(tree, field)[tree.span(node)] for node in tree.paths[leaf]])


def distinct_tokens(trees):
    """How many different beginnings the trees' paths have."""
    texts = [path(tree, leaf).tolist() for tree in trees for leaf in tree.leaves]
    return len({tuple(text[: end + 1]) for text in texts for end in range(len(text))})


def random_tree(rng, size=8):
    """Random shape, tokens and rewards. Inner turns end with an observation."""
    parents = [-1, *(int(rng.integers(i)) for i in range(1, size))]
    nodes = {i: Node(parent, reward=rng.normal()) for i, parent in enumerate(parents)}
    for i, node in nodes.items():
        if i:
            count = int(rng.integers(1, 9))
            node.add_sampled(rng.integers(256, size=count).tolist(), (-rng.random(count)).tolist())
        if i in parents:
            node.add_given(rng.integers(256, size=rng.integers(1, 9)).tolist())
    return Tree.build(nodes, size)


def tree_with_contexts(rng, size=8):
    """A random tree. In turn, its turns continue their parent, no node, and their grandparent."""
    nodes = random_tree(rng, size).nodes()
    for i, node in nodes.items():
        if node.parent > 0 and i % 3:
            node.context = -1 if i % 3 == 1 else nodes[node.parent].parent
            prompt = rng.integers(256, size=12 if node.context < 0 else i % 2).tolist()
            node.tokens[:0] = prompt
            node.sampled[:0] = [False] * len(prompt)
            node.logprobs[:0] = [0.0] * len(prompt)
    return Tree.build(nodes, size)


def play(rules, *segments, state=None, question=None):
    """Plays whole segments, as if a policy had sampled them. Returns the last transition."""
    state = state or begin(rules, question or Task("Where?", ("Paris",), "toy")).state
    for segment in segments:
        tokens = rules.chat.tokenizer.encode(segment, special=True)
        step = rules.resume(state, Sampled(tokens, stopped=True))
        events = [*step.events]
        while isinstance(step.request, RunJobs) and not step.state.episode.end:
            step = rules.resume(step.state, run_jobs(step.request.jobs))
            events += step.events
        state = step.state
    return step._replace(events=events)


def run_jobs(jobs, timeout=30):
    with Executor(workers=8, timeout=timeout) as executor:
        executor.submit(None, jobs)
        return executor.collect(wait=True)[0][1]


def score(rules, step, training=True):
    return rules.scorer(step.state, training=training).function()


def roomy(env=None, **limits):
    return rules(env, 4096, **{"max_prompt_tokens": 1000} | limits)


def json_call(name="search", /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
