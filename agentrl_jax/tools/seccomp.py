"""The kernel's filter of the system calls that sandboxed code may make."""

import errno
import platform
import struct

# The calls that make processes, threads, sockets, namespaces, keys, and memory outside the address
# space, with their numbers on each architecture.
_DENIED = {
    "x86_64": {
        "clone": 56,
        "clone3": 435,
        "socket": 41,
        "socketpair": 53,
        "io_uring_setup": 425,
        "unshare": 272,
        "memfd_create": 319,
        "memfd_secret": 447,
        "shmget": 29,
        "semget": 64,
        "msgget": 68,
        "add_key": 248,
        "request_key": 249,
        "keyctl": 250,
        "fork": 57,
        "vfork": 58,
    },
    "aarch64": {
        "clone": 220,
        "clone3": 435,
        "socket": 198,
        "socketpair": 199,
        "io_uring_setup": 425,
        "unshare": 97,
        "memfd_create": 279,
        "memfd_secret": 447,
        "shmget": 194,
        "semget": 190,
        "msgget": 186,
        "add_key": 217,
        "request_key": 218,
        "keyctl": 219,
    },
}
_AUDIT_NUMBERS = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_FIRST_X32_CALL = 1 << 30

# Classic BPF: its operations, where it finds its inputs, and its verdicts.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_RETURN = 0x06
_CALL_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ALLOW = 0x7FFF0000
_DENY = 0x00050000 | errno.EPERM


def is_available() -> bool:
    return platform.machine() in _DENIED


def program() -> bytes:
    """A filter that fails the calls of `_DENIED`, and all calls of another architecture."""
    machine = platform.machine()
    calls = list(_DENIED[machine].values())
    # Every jump lands on the last instruction.
    instructions = [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_IF_EQUAL, _AUDIT_NUMBERS[machine], else_skip=len(calls) + 3),
        _instruction(_LOAD, _CALL_OFFSET),
        _instruction(_IF_AT_LEAST, _FIRST_X32_CALL, then_skip=len(calls) + 1),
    ]
    for index, call in enumerate(calls):
        instructions.append(_instruction(_IF_EQUAL, call, then_skip=len(calls) - index))
    instructions.append(_instruction(_RETURN, _ALLOW))
    instructions.append(_instruction(_RETURN, _DENY))
    return b"".join(instructions)


def _instruction(operation: int, operand: int, *, then_skip: int = 0, else_skip: int = 0) -> bytes:
    return struct.pack("HBBI", operation, then_skip, else_skip, operand)
