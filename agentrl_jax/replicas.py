"""Running a step body on every data-parallel replica.

Bodies hold no mesh. Each is written for one replica, and sums over `AXIS` where it must. The
engine compiles them through a `Replicas`: `MeshReplicas` here, or one built on `jax.pmap`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from agentrl_jax.errors import UsageError

AXIS = "data"


class Replicas(Protocol):
    """A set of devices that each run the same body on their own data."""

    count: int

    def share(self, values: Any) -> Any:
        """Puts a copy of a pytree on every replica."""

    def abstract(self, shapes: Any) -> Any:
        """What `share` would return, as shapes with shardings."""

    def compile(
        self,
        body: Callable[..., Any],
        *,
        shared: int,
        shared_result: bool = False,
        donate: Sequence[int] = (),
    ) -> Callable[..., Any]:
        """Compiles `body`.

        All replicas see the same first `shared` arguments. The others have a leading replica axis
        that the body does not see. So has the result, unless `shared_result` says that all
        replicas compute the same one. `donate` lists the arguments whose memory may be reused.
        """


class MeshReplicas:
    """Replicas along the `data` axis of a mesh, under `jax.jit`."""

    def __init__(self, devices: Sequence[jax.Device] | None = None):
        self.mesh = Mesh(np.array(devices or jax.devices()), (AXIS,))
        self.count = self.mesh.size

    @classmethod
    def parse(cls, spec: str | None) -> "MeshReplicas":
        """Reads `--mesh`. No value means every device."""
        if not spec:
            return cls()
        name, _, size = spec.partition("=")
        if name != AXIS or not size.isdecimal() or not 1 <= int(size) <= jax.device_count():
            raise UsageError(f"--mesh={spec}: write data=N, with N from 1 to {jax.device_count()}.")
        return cls(jax.devices()[: int(size)])

    def share(self, values: Any) -> Any:
        return jax.device_put(values, NamedSharding(self.mesh, PartitionSpec()))

    def abstract(self, shapes: Any) -> Any:
        sharding = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(lambda x: x.update(sharding=sharding), shapes)

    def compile(
        self,
        body: Callable[..., Any],
        *,
        shared: int,
        shared_result: bool = False,
        donate: Sequence[int] = (),
    ) -> Callable[..., Any]:
        everywhere, split = PartitionSpec(), PartitionSpec(AXIS)
        result = everywhere if shared_result else split

        def on_replica(common: Any, own: Any) -> Any:
            out = body(*common, *jax.tree.map(lambda x: x[0], own))
            return out if shared_result else jax.tree.map(lambda x: x[None], out)

        def program(*arguments: Any) -> Any:
            # Loop counts differ between replicas, which the varying-axes check rejects.
            return jax.shard_map(
                on_replica,
                mesh=self.mesh,
                in_specs=(everywhere, split),
                out_specs=result,
                check_vma=False,
            )(arguments[:shared], arguments[shared:])

        program.__name__ = getattr(body, "func", body).__name__
        return jax.jit(
            program, donate_argnums=tuple(donate), out_shardings=NamedSharding(self.mesh, result)
        )


def stack(values: Sequence[Any]) -> Any:
    """Joins host pytrees along a new leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *values)


def unstack(values: Any) -> list[Any]:
    """Fetches a pytree and splits it along its leading axis."""
    leaves, structure = jax.tree.flatten(jax.device_get(values))
    return [jax.tree.unflatten(structure, parts) for parts in zip(*leaves, strict=True)]
