# SPDX-License-Identifier: LGPL-2.1-or-later
"""Builds a library that comes between QEMU and the kernel."""

from pathlib import Path

from workloads import host


def prefix(source: Path, **environment: object) -> list[str]:
    """For the `prefix` of a Config: preloads this C file, and gives it these variables."""

    def make(out: Path) -> None:
        host.run("gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", out / "preload.so", source)

    library = host.cached(source.stem, [source], make) / "preload.so"
    return ["env", f"LD_PRELOAD={library}", *(f"{k}={v}" for k, v in environment.items())]
