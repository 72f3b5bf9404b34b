# SPDX-License-Identifier: LGPL-2.1-or-later
"""Builds the libraries in this folder that come between QEMU and the kernel."""

from pathlib import Path

from workloads import host


def prefix(name, **environment):
    """For the `prefix` of a Config: preloads NAME.c, and gives it these variables."""
    source = Path(__file__).with_name(f"{name}.c")

    def make(out):
        host.run("gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", out / "preload.so", source)

    library = host.cached(name, [source], make) / "preload.so"
    return ["env", f"LD_PRELOAD={library}", *(f"{k}={v}" for k, v in environment.items())]
