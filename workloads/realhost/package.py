# SPDX-License-Identifier: LGPL-2.1-or-later
"""Halite's package in a test host, which has no network to fetch its dependencies from."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from workloads import host
from workloads.realhost import images
from workloads.realhost.machine import Machine

_APT = "DEBIAN_FRONTEND=noninteractive apt --yes"
_STAMP = "/root/installed"


def _offer_dependencies(machine: Machine, packages: Sequence[Path | str]) -> None:
    """Make a repository in the host of whatever these need that it was not built with."""
    with tempfile.TemporaryDirectory(prefix="halite-") as directory:
        fetch = Path(__file__).with_name("fetch-dependencies")
        suite = images.SUITES[machine.release]
        subprocess.check_call([fetch, suite, machine.files / "status", directory, *packages])
        machine.upload(Path(directory), "/srv/dependencies", ".")
    machine.run(
        "echo 'deb [trusted=yes] file:/srv/dependencies ./' >/etc/apt/sources.list; apt-get update"
    )


def offer(machine: Machine, packages: Sequence[Path]) -> None:
    _offer_dependencies(machine, packages)
    machine.run("rm -rf /srv/packages")
    for package in packages:
        machine.upload(package.parent, "/srv/packages", package.name)
    machine.run(f"echo {host.fingerprint(packages)} >/srv/packages/stamp")


def install_offered(machine: Machine) -> None:
    """As the README says. It may be an upgrade, a downgrade or a reinstallation."""
    machine.run(
        f"cd /srv/packages; rm -f {_STAMP}\n"
        f"{_APT} install --reinstall --allow-downgrades ./*.deb; cp stamp {_STAMP}"
    )


def install(machine: Machine, packages: Sequence[Path]) -> None:
    offer(machine, packages)
    install_offered(machine)


def install_from_debian(machine: Machine, name: str) -> None:
    if not machine.succeeds(f"dpkg --status {name}"):
        _offer_dependencies(machine, [name])
        machine.run(f"{_APT} install --no-install-recommends {name}")


def is_installed(machine: Machine, packages: Sequence[Path]) -> bool:
    return machine.succeeds(f"grep -q {host.fingerprint(packages)} {_STAMP}")


def remove(machine: Machine) -> None:
    machine.run(f"rm {_STAMP}; {_APT} remove halite")
