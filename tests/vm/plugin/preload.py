# SPDX-License-Identifier: LGPL-2.1-or-later
"""The libraries in this folder that come between QEMU and the kernel."""

from pathlib import Path

from workloads import preload


def prefix(name, **environment):
    """For the `prefix` of a Config: preloads NAME.c, and gives it these variables."""
    return preload.prefix(Path(__file__).with_name(f"{name}.c"), **environment)
