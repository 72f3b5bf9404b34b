# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite serve, with ephemeral clones as its work. test_virsh_bucket_restore.py has its workers."""

import json
import shutil
from pathlib import Path

import pytest

from workloads import host

CALL = """
import socket, sys
call = socket.socket(socket.AF_UNIX)
call.connect(sys.argv[1])
print(len(call.recv(1)))
"""


@pytest.fixture
def ephemeral(virt, with_disk):
    """ephemeral(name) starts such a clone, and gives its overlays."""
    domain = with_disk()
    domain.halite("checkpoint", "--name=warm", "--trace-ms=0")

    def start(name):
        said = virt.halite(
            "clone",
            "--allow-duplicate-identity",
            "--json",
            "--ephemeral",
            f"{domain.name}@warm",
            name,
        )
        return [Path(path) for path in json.loads(said)["clones"][0]["files"] if ".qcow2" in path]

    yield start
    for name in virt.virsh("list", "--name", "--transient").split():
        virt.virsh("destroy", name)
    host.wait_for(lambda: not virt.processes("halite-serve"), "the service to end")


def await_removal(files):
    assert files
    host.wait_for(lambda: not any(path.exists() for path in files), "a clone's files to go")


def runtime_directory(virt):
    (directory,) = virt.inside("/run/halite-serve").iterdir()
    return Path("/run/halite-serve", directory.name)


def test_one_service_goes_on_after_a_kill_and_a_restart_of_libvirtd(virt, ephemeral, refused):
    first, second, third = map(ephemeral, ("first", "second", "third"))
    assert len(virt.processes("halite-serve")) == 1
    refused("serve", says="running already")

    # A reboot also takes the runtime directory.
    virt.kill("halite-serve")
    virt.virsh("destroy", "first")
    virt.run("rm", "-r", "/run/halite-serve")
    assert all(path.exists() for path in first)
    virt.halite("list")
    await_removal(first)

    virt.stop("libvirtd")
    virt.run("sh", "-c", "kill -KILL $(cat /run/libvirt/qemu/second.pid)")
    log = virt.inside(runtime_directory(virt) / "log")
    host.wait_for(lambda: "cannot connect to libvirt" in log.read_text(), "a complaint")
    assert all(path.exists() for path in second)
    virt.start_libvirtd()
    await_removal(second)

    assert all(path.exists() for path in third)
    virt.virsh("destroy", "third")
    await_removal(third)


def test_only_its_owner_is_answered_and_only_its_own_clones_are_removed(virt, ephemeral):
    files = ephemeral("brief")
    socket = runtime_directory(virt) / "socket"
    call = ("/usr/bin/python3", "-c", CALL, socket)
    assert "PermissionError" in virt.run(*call, user="nobody", check=False).stderr
    virt.run("chmod", "-R", "a+rwX", "/run/halite-serve")
    assert (virt.run(*call, user="nobody").stdout, virt.run(*call).stdout) == ("0\n", "1\n")
    assert "other users have access" in virt.run("halite", "list").stderr
    virt.run("chmod", "-R", "go-rwx", "/run/halite-serve")

    # As from a session whose libvirt this service would not reach.
    (entry,) = Path(virt.env["HALITE_CATALOGUE"]).glob("clones/*.json")
    text = entry.read_text()
    entry.write_text(json.dumps(json.loads(text) | {"service": "/run/user/1000/halite-serve/x"}))
    virt.virsh("destroy", "brief")
    host.wait_for(lambda: not virt.processes("halite-serve"), "the service to end")
    assert all(path.exists() for path in files)
    entry.write_text(text)
    virt.halite("serve")
    assert not any(path.exists() for path in files)


def test_it_takes_its_socket_from_systemd(virt, ephemeral):
    if not shutil.which("systemd-socket-activate"):
        pytest.skip("needs systemd-socket-activate")
    virt.halite("serve")
    socket = runtime_directory(virt) / "socket"
    virt.run("rm", socket)
    with virt.spawn(
        "systemd-socket-activate", "-l", socket, "-E", "HALITE_CATALOGUE", "halite", "serve"
    ) as activated:
        assert "Listening" in activated.stdout.readline()
        files = ephemeral("brief")
        assert len(virt.processes("halite-serve")) == 1 and activated.poll() is None
        virt.virsh("destroy", "brief")
        assert activated.wait(60) == 0
    assert not any(path.exists() for path in files)
