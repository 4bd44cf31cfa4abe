"""`Replicas` on `jax.pmap`, to show that the bodies of a step need no mesh."""

import functools

import jax
import numpy as np

from agentrl_jax.parallel.hardware import local_chip
from agentrl_jax.parallel.replicas import has_replica_axis
from agentrl_jax.parallel.sharding import DATA, EXPERT, FSDP, TENSOR


class PmapReplicas:
    """One replica on each of `count` local devices, each with all the weights."""

    def __init__(self, count):
        self.count = count
        self.shape = {DATA: count, FSDP: 1, EXPERT: 1, TENSOR: 1}
        self.chip = local_chip()

    def share(self, values):
        return values  # `in_axes=None` broadcasts them.

    def abstract(self, shapes, specs):
        return shapes

    def local(self):
        return self

    def localize(self, weights):
        return weights

    def compile(self, body, inputs, outputs, donate=()):
        def axes(specs):
            return jax.tree.map(lambda spec: 0 if has_replica_axis(spec) else None, specs)

        mapped = jax.pmap(
            lambda _, *arguments: body(*arguments),
            DATA,
            in_axes=(0, *axes(inputs)),
            out_axes=axes(outputs),
        )
        return functools.partial(mapped, np.arange(self.count))  # `pmap` must map over something.

    compile_whole = compile  # Each device has whole arrays anyway.
