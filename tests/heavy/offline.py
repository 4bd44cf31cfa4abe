"""Runs a command with only a loopback network, where the system allows that."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

ISOLATE = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
SET_FLAGS, UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP

command = sys.argv[1:]
if command[0] == "--inside":
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    command = command[1:]
elif subprocess.run(" ".join([*ISOLATE, "true"]), shell=True, check=False).returncode == 0:
    command = [*ISOLATE, sys.executable, __file__, "--inside", *command]
else:
    print("No network namespace here: only the libraries' own settings apply.", file=sys.stderr)
os.execvp(command[0], command)
