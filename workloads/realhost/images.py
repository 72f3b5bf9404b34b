# SPDX-License-Identifier: LGPL-2.1-or-later
"""The disks of the test hosts and of their guest. Building them needs root or sudo."""

import subprocess
from pathlib import Path

from workloads import host

SUITES = {"debian12": "bookworm", "debian13": "trixie"}
_HERE = Path(__file__).parent


def _build(name: str, source: Path, arguments: list[str], also: list[Path]) -> Path:
    return host.cached(
        name,
        [*sorted(source.iterdir()), *also],
        lambda out: subprocess.check_call([source / "build", *arguments, out]),
    )


def host_files(release: str) -> Path:
    """The directory with a host's kernel, initrd, root.img, dpkg status and SSH key."""
    return _build(f"test-host-{release}", _HERE / "host-root", [SUITES[release]], [])


def guest_files(flavour: str = "cloud-amd64") -> Path:
    """The directory with the guest's kernel, initrd and root.img. `flavour` is the kernel's."""
    agent = _HERE.parent / "debian-root/agent"
    return _build(f"test-guest-{flavour}", _HERE / "guest-root", [flavour], [agent])
