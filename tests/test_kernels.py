"""The Pallas kernels, interpreted, against plain XLA. And the whole step, lowered for each chip."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax._src.pallas.mosaic.interpret.shared_memory import SharedMemory
from jax._src.pallas.mosaic.interpret.utils import to_range
from jax._src.state.types import ReshapeTransform

from agentrl_jax.models.cache import empty_cache
from agentrl_jax.models.config import Sliding
from agentrl_jax.models.layers.kernels.tree import visible_blocks
from agentrl_jax.models.layers.rope import Rope
from agentrl_jax.models.layers.tree_mask import TreeMask
from agentrl_jax.models.shapes import SHAPES
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.planning.recipe import Recipe
from agentrl_jax.planning.rehearsal import Understudy, rehearse
from experiments import check_kernels
from tests import families, toys
from tests.test_rollout import TREE, assert_fresh_logprobs

CHIPS = {kind: Chip("cpu", 2**31, kind, interpret=True) for kind in ("tpu", "gpu")}


@pytest.mark.parametrize("kind", CHIPS)
@pytest.mark.parametrize("window", [None, 100])
def test_tree_attention_and_its_gradients(kind, window):
    assert check_kernels.tree_error(CHIPS[kind], "float32", 24, window) < 1e-5


@pytest.fixture
def reshaped_reads(monkeypatch):
    """JAX's ragged kernel reads through a reshaped reference, which its interpreter cannot do."""
    plain_get = interpreter.get

    def get(token, device, core, space, buffer, transforms, *rest, **options):
        at = next((i for i, x in enumerate(transforms) if isinstance(x, ReshapeTransform)), None)
        token, array = plain_get(
            token, device, core, space, buffer, transforms[:at], *rest, **options
        )
        if at is not None:
            index = to_range(jax.tree.map(int, transforms[at + 1 :]))
            array = array.reshape(transforms[at].shape)[index]
        return token, array

    get.__wrapped__ = plain_get.__wrapped__  # Transfers call this.
    monkeypatch.setattr(interpreter, "get", get)


@pytest.fixture
def masked_writes(monkeypatch):
    """The interpreter checks a masked write's first axis against the sizes of the others."""
    plain_swap = SharedMemory.swap_buffer_content

    def swap(memory, key, index, value, mask, *rest, **options):
        if mask is not None:
            value = np.where(mask, value, memory.mem[key][index])
        return plain_swap(memory, key, index, value, None, *rest, **options)

    monkeypatch.setattr(SharedMemory, "swap_buffer_content", swap)


@pytest.mark.usefixtures("reshaped_reads", "masked_writes")
@pytest.mark.parametrize(("chunk", "window"), [(1, None), (32, None), (1, 100)])
@pytest.mark.parametrize("kind", CHIPS)
def test_paged_attention(kind, chunk, window):
    assert check_kernels.paged_error(CHIPS[kind], "float32", chunk, 24, window) < 1e-5


@pytest.mark.parametrize("error", [1e-6, 0.1, float("nan")])
def test_the_check_of_the_kernels_fails_unless_all_are_right(error, monkeypatch):
    monkeypatch.setattr(check_kernels, "local_chip", lambda: CHIPS["gpu"])
    monkeypatch.setattr(check_kernels, "tree_error", lambda *_: 0.0)
    monkeypatch.setattr(check_kernels, "paged_error", lambda *_: error)
    right = error < 1e-4
    with contextlib.nullcontext() if right else pytest.raises(SystemExit, match="kernel is wrong"):
        check_kernels.main()


def test_a_tpu_moves_at_least_128_kib_of_the_pool_at_a_time():
    """With two of Qwen3-4B's heads on a chip, as in the recipe."""
    config = dataclasses.replace(SHAPES["Qwen/Qwen3-4B"], num_key_value_heads=2)
    (pool,) = jax.eval_shape(lambda: empty_cache(config, 1, "bfloat16", CHIPS["tpu"]))[0]
    assert pool.size * pool.dtype.itemsize == 128 * 2**10


def test_blocks_that_the_mask_empties_are_not_visited():
    # A prompt of one block with branches of two and one, then another tree.
    order, counts, reach = visible_blocks(
        TreeMask(np.array([[8, 8], [6, 6], [6, 6], [8, 8], [10, 10]]))
    )
    seen = [row[:n].tolist() for row, n in zip(order.reshape(5, 5), counts, strict=True)]
    assert seen == [[0], [0, 1], [0, 1, 2], [0, 3], [4]]
    assert reach.tolist() == [4, 3, 3, 4, 5]


def test_a_rollout_through_the_kernels_has_the_logprobs_of_a_fresh_pass():
    devices = toys.replicas("tensor=2", kernels="gpu")
    rollouts, _ = toys.grow(toys.searcher(), growth=TREE, devices=devices)
    assert_fresh_logprobs(rollouts, toys.searcher())


@pytest.mark.parametrize(
    ("kind", "platform", "call"), [("gpu", "cuda", "triton"), ("tpu", "tpu", "tpu_custom_call")]
)
@pytest.mark.parametrize("family", ["dense", pytest.param("hybrid", marks=pytest.mark.slow)])
def test_the_whole_step_lowers_with_its_kernels(
    kind, platform, call, family, monkeypatch, toy_folder
):
    if jax.__version_info__ >= (0, 11):  # It asks which GPU this is, and the mesh is of CPUs.
        name = "jax._src.pallas.triton.gpu_info.get_device_kind"
        monkeypatch.setattr(name, lambda: "NVIDIA H100")
    tpu_info = "jax._src" if jax.__version_info__ >= (0, 11) else "jax._src.pallas.mosaic"
    monkeypatch.setattr(f"{tpu_info}.tpu_info.get_device_kind", lambda: "TPU v6 lite")
    monkeypatch.setattr(f"{tpu_info}.tpu_info.get_num_device_cores", lambda: 1)
    with_kernels = set()

    def lower(traced):
        if call in traced.lower(lowering_platforms=(platform,)).as_text():
            with_kernels.add(traced.fun_name)

    mesh = toys.replicas("data=2,fsdp=2,tensor=2").mesh
    recipe = Recipe.of({"model": str(toy_folder), "dtype": "bfloat16"})
    config = dataclasses.replace(
        toys.CONFIG, sliding=Sliding((True, False), 9, Rope()), lora_rank=2
    )
    if family == "hybrid":
        mesh = toys.replicas("fsdp=2,expert=2,tensor=2").mesh
        config = families.config("qwen3_5_moe_text")
    replicas = Understudy(mesh, Chip(kind, 2**34, kind), lower)
    rehearse(dataclasses.replace(recipe, config=config), replicas)
    assert with_kernels == {"prefill", "decode", "accumulate", "run_model"}


def test_the_experts_kernel_with_several_tiles():
    assert check_kernels.experts_error(CHIPS["gpu"], "float32", 8) < 1e-5
