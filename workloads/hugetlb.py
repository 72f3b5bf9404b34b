# SPDX-License-Identifier: LGPL-2.1-or-later
"""The host's pool of 2 MiB hugetlb pages."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

_POOL = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")


def _count(name: str) -> int:
    path = _POOL / f"{name}_hugepages"
    return int(path.read_text()) if path.exists() else 0


def spare_mib() -> int:
    """What is neither in use nor reserved."""
    return 2 * (_count("free") - _count("resv"))


@contextlib.contextmanager
def pool_with(mib: int) -> Iterator[None]:
    """Meanwhile, exactly this much is spare. It is a setting of the whole host."""
    before = _count("nr")
    try:
        (_POOL / "nr_hugepages").write_text(str(before + (mib - spare_mib()) // 2))
        if spare_mib() < mib:
            raise MemoryError(f"the host has only {spare_mib()} of {mib} MiB in huge pages")
        yield
    finally:
        (_POOL / "nr_hugepages").write_text(str(before))


def at_least(mib: int, change_host: bool) -> contextlib.AbstractContextManager[None]:
    """For the soak and the benchmark, which change the pool only if they are told that they may."""
    if spare_mib() >= mib:
        return contextlib.nullcontext()
    if not change_host:
        sys.exit(f"this needs {mib} MiB of free hugetlb pages, or --change-host")
    return pool_with(mib)
