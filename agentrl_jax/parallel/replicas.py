"""Running a step body on every replica.

Bodies hold no mesh. Each is written for one device, with the collectives of `sharding`. The engine
compiles them through a `Replicas`: `MeshReplicas` here, or one built on `jax.pmap`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from agentrl_jax.parallel import hosts, sharding
from agentrl_jax.parallel.hardware import Chip, local_chip, watch_compiler
from agentrl_jax.parallel.mesh import make_mesh
from agentrl_jax.parallel.sharding import AXES, REPLICA, TENSOR

SAME = PartitionSpec()  # One value for all replicas.
EACH = PartitionSpec(REPLICA)  # A leading replica axis, which the body does not see.
_KEPT_PROGRAMS = 64


class Replicas(Protocol):
    """Groups of devices that each run the same body on their own data.

    Attributes:
      count: how many.
      shape: the devices along each of `sharding.AXES`.
      chip: what each device is.
    """

    count: int
    shape: Mapping[str, int]
    chip: Chip

    def share(self, values: Any) -> Any:
        """Puts a host pytree on the devices. Each gets only its part, by `sharding.specs`."""

    def abstract(self, shapes: Any, specs: Any) -> Any:
        """The shapes, with the shardings that `specs` stand for."""

    def local(self) -> "Replicas":
        """This host's replicas, which need no other host."""

    def localize(self, weights: Any) -> Any:
        """Hands weights that each replica has whole to `local()`, without a copy."""

    def compile(
        self, body: Callable[..., Any], inputs: tuple, outputs: Any, donate: Sequence[int] = ()
    ) -> Callable[..., Any]:
        """Compiles `body`.

        Args:
          body: a function of one device's values.
          inputs: for each argument, `SAME`, `EACH`, or a pytree of `PartitionSpec`.
          outputs: the same for the result.
          donate: the arguments whose memory may be reused.
        """

    def compile_whole(
        self, body: Callable[..., Any], inputs: tuple, outputs: Any, donate: Sequence[int] = ()
    ) -> Callable[..., Any]:
        """As `compile`, for a body that sees whole arrays. The compiler adds the collectives."""


class MeshReplicas:
    """Replicas along the `data`, `fsdp` and `expert` axes of a mesh, under `jax.jit`."""

    def __init__(self, mesh: Mesh, chip: Chip):
        self.mesh, self.chip = mesh, chip
        self.shape: Mapping[str, int] = dict(mesh.shape)
        self.count = math.prod(self.shape[axis] for axis in REPLICA)

    @classmethod
    def parse(cls, spec: str | None) -> "MeshReplicas":
        """Reads the setting `mesh`, for the devices of all hosts, which must all call it."""
        watch_compiler()
        chip = local_chip()
        # The memory decides the shapes of programs, in which all hosts must agree.
        chip = dataclasses.replace(chip, memory=min(hosts.exchange(chip.memory)))
        return cls(make_mesh(spec, jax.devices()), chip)

    def share(self, values: Any) -> Any:
        return _place(values, _shardings(self.mesh, sharding.specs(values)))

    def abstract(self, shapes: Any, specs: Any) -> Any:
        def placed(shape: jax.ShapeDtypeStruct, place: NamedSharding) -> jax.ShapeDtypeStruct:
            return shape.update(sharding=place)

        return jax.tree.map(placed, shapes, _shardings(self.mesh, specs))

    def local(self) -> "MeshReplicas":
        return MeshReplicas(self.host_mesh(jax.process_index()), self.chip)

    def host_mesh(self, host: int) -> Mesh:
        """One host's devices, with all its replicas along `data`."""
        devices = [device for device in self.mesh.devices.flat if device.process_index == host]
        return Mesh(np.reshape(devices, (-1, 1, 1, self.shape[TENSOR])), AXES)

    def localize(self, weights: Any) -> Any:
        def rewrap(x: jax.Array, place: NamedSharding) -> jax.Array:
            shards = [shard.data for shard in x.addressable_shards]
            return jax.make_array_from_single_device_arrays(x.shape, place, shards)

        places = _shardings(self.local().mesh, sharding.specs(weights, in_replica=True))
        return jax.tree.map(rewrap, weights, places)

    def compile(
        self, body: Callable[..., Any], inputs: tuple, outputs: Any, donate: Sequence[int] = ()
    ) -> Callable[..., Any]:
        return self.runner(_jit_per_device, body, inputs, outputs, donate)

    def compile_whole(
        self, body: Callable[..., Any], inputs: tuple, outputs: Any, donate: Sequence[int] = ()
    ) -> Callable[..., Any]:
        return self.runner(_jit_whole, body, inputs, outputs, donate)

    def runner(
        self, jit: Callable, body: Callable, inputs: tuple, outputs: Any, donate: Sequence[int]
    ) -> Callable[..., Any]:
        """What runs `body`, as compiled by `jit`, on arguments that every host has."""
        specs, structure = jax.tree.flatten((inputs, outputs))
        program = _shared_program(jit, self.mesh, body, tuple(specs), structure, tuple(donate))
        if not self.mesh.is_multi_process:
            return program
        places = _shardings(self.mesh, inputs)
        return lambda *arguments: program(*_place(arguments, places))


@functools.lru_cache(maxsize=_KEPT_PROGRAMS)
def _shared_program(
    jit: Callable, mesh: Mesh, body: Callable, specs: tuple, structure: Any, donate: tuple
) -> Callable[..., Any]:
    """Equal bodies share a program. For a small model, tracing takes longer than training."""
    inputs, outputs = jax.tree.unflatten(structure, specs)
    return jit(mesh, body, inputs, outputs, donate)


def _jit_per_device(
    mesh: Mesh, body: Callable, inputs: tuple, outputs: Any, donate: Sequence[int]
) -> Any:
    def on_device(*arguments: Any) -> Any:
        result = body(*_map_replica_axes(lambda x: x[0], inputs, arguments))
        return _map_replica_axes(lambda x: x[None], outputs, result)

    on_device.__name__ = getattr(body, "func", body).__name__
    # Loop counts differ between replicas, which the varying-axes check rejects.
    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False
    )
    return _jit_whole(mesh, mapped, inputs, outputs, donate)


def _jit_whole(
    mesh: Mesh, body: Callable, inputs: tuple, outputs: Any, donate: Sequence[int]
) -> Any:
    return jax.jit(
        body,
        in_shardings=_shardings(mesh, inputs),
        out_shardings=_shardings(mesh, outputs),
        donate_argnums=tuple(donate),
    )


def _shardings(mesh: Mesh, specs: Any) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def has_replica_axis(spec: PartitionSpec) -> bool:
    return tuple(spec)[:1] == tuple(EACH)


def stack(values: Sequence[Any]) -> Any:
    """Joins host pytrees along a new leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *values)


def unstack(values: Any) -> list[Any]:
    """Fetches a pytree and splits it along its leading axis."""
    leaves, structure = jax.tree.flatten(jax.device_get(values))
    return [jax.tree.unflatten(structure, parts) for parts in zip(*leaves, strict=True)]


def _map_replica_axes(function: Callable, specs: Any, values: Any) -> Any:
    return jax.tree.map(
        lambda spec, part: jax.tree.map(function, part) if has_replica_axis(spec) else part,
        specs,
        values,
    )


def _place(values: Any, shardings: Any) -> Any:
    """Copies host arrays, which are the same on every host, shard by shard."""

    def place(x: Any, where: NamedSharding) -> jax.Array:
        if isinstance(x, jax.Array) and x.sharding.device_set == where.device_set:
            return jax.device_put(x, where)
        x = np.asarray(x)
        # On a CPU a device may adopt a host buffer, and an update would then write into it.
        return jax.make_array_from_callback(x.shape, where, lambda part: x[part].copy())

    return jax.tree.map(
        lambda s, part: jax.tree.map(lambda x: place(x, s), part), shardings, values
    )
