"""A run's metrics as TensorBoard events.

tensorboardX encodes them, and we write them: its writer is a thread, which would hide a full disk.
"""

import math
import struct
import time
from collections.abc import Mapping
from typing import Any

from etils import epath

from agentrl_jax.runs.storage import append, write_whole


def scalars(record: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The finite numbers of a record. Nested ones are named as `eval_by_source/nq/em`."""
    found: dict[str, float] = {}
    for name, value in record.items():
        if isinstance(value, Mapping):
            found |= scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            found[prefix + name] = value
    return found


class EventFile:
    """One launch's events. They replace those of earlier launches from their first step on."""

    def __init__(self, folder: epath.Path):
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._is_begun = False

    def add(self, record: Mapping[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.proto.summary_pb2 import Summary

        now = time.time()
        step = record["step"]
        if not self._is_begun:
            version = Event(wall_time=now, file_version="brain.Event:2")
            start = SessionLog(status=SessionLog.START)
            restart = Event(wall_time=now, step=step, session_log=start)
            write_whole(self._path, _framed(version) + _framed(restart))
            self._is_begun = True
        values = [Summary.Value(tag=name, simple_value=x) for name, x in scalars(record).items()]
        event = Event(wall_time=now, step=step, summary=Summary(value=values))
        append(self._path, _framed(event))


def _framed(event: Any) -> bytes:
    """A TFRecord: the length and the data, each followed by its checksum."""
    from tensorboardX.record_writer import masked_crc32c

    def with_checksum(part: bytes) -> bytes:
        return part + struct.pack("<I", masked_crc32c(part))

    data = event.SerializeToString()
    return with_checksum(struct.pack("<Q", len(data))) + with_checksum(data)
