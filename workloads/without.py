# SPDX-License-Identifier: LGPL-2.1-or-later
"""Runs a command as if the kernel lacked a feature: without.py FEATURE COMMAND..."""

import ctypes
import errno
import fcntl
import os
import sys

# Each rule is a system call, its errno, and maybe the index and value of one argument.
FEATURES: dict[str, list[tuple[str, int, tuple[int, int] | None]]] = {
    "io_uring": [("io_uring_setup", errno.EPERM, None)],
    "leases": [("fcntl", errno.EINVAL, (1, fcntl.F_SETLEASE))],
    "userfaultfd": [("userfaultfd", errno.ENOSYS, None), ("ioctl", errno.ENOTTY, (1, 0xAA00))],
    # USERFAULTFD_IOC_NEW, UFFDIO_MOVE and MADV_COLLAPSE, none of which Linux 5.15 has.
    "recent-calls": [
        ("ioctl", errno.ENOTTY, (1, 0xAA00)),
        ("ioctl", errno.EINVAL, (1, 0xC028AA05)),
        ("madvise", errno.EINVAL, (2, 25)),
    ],
}
_ALLOW, _ERRNO, _MASKED_EQUAL = 0x7FFF0000, 0x50000, 7


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


def prefix(feature: str) -> list[str]:
    """For the `prefix` of a Config or a Halited."""
    return [sys.executable, "-I", __file__, feature]


def main(feature: str, *command: str) -> None:
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))
    for name, error, match in FEATURES[feature]:
        call = seccomp.seccomp_syscall_resolve_name(name.encode())
        test = match and ctypes.byref(_Comparison(match[0], _MASKED_EQUAL, 0xFFFFFFFF, match[1]))
        if seccomp.seccomp_rule_add_array(context, _ERRNO | error, call, bool(match), test):
            sys.exit(f"cannot filter {name}")
    if seccomp.seccomp_load(context):
        sys.exit("cannot load the seccomp filter")
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
