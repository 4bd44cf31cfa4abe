"""What the devices offer: their memory and their fast number type. And a count of compilations."""

import functools
import os
from pathlib import Path

import jax

DTYPES = ("float32", "bfloat16")


def fastest_dtype() -> str:
    """bfloat16 where the hardware multiplies it natively, else float32."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        features = Path("/proc/cpuinfo")
        native = features.exists() and "avx512_bf16" in features.read_text()
    else:
        native = device.platform == "tpu" or float(getattr(device, "compute_capability", 8)) >= 8
    return "bfloat16" if native else "float32"


def device_memory() -> int:
    """Bytes per device. CPU devices share the machine's memory."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()


def compilations() -> int:
    """How many programs XLA has compiled since the first call of this function."""
    return len(_compilation_times())


@functools.cache
def _compilation_times() -> list[float]:
    times: list[float] = []

    def record(event: str, duration_secs: float, **_: object) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            times.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(record)
    return times
