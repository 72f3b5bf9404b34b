# SPDX-License-Identifier: LGPL-2.1-or-later
"""Fixtures for the tests of scripts/test-host; see docs/internals/test-host.md.

Booting is slow, so all tests share one host and one guest. Each fixture mends what an earlier test
has left otherwise, so that any selection of tests runs in any order.
"""

import os
from pathlib import Path

import pytest

from workloads import host, s3
from workloads.realhost import guest, images, package
from workloads.realhost.guest import Guest
from workloads.realhost.kernel_log import KernelLog
from workloads.realhost.machine import MEMORY_DEBUGGING, RELAY, Machine

pytest.register_assert_rewrite("host_steps")


def pytest_addoption(parser):
    group = parser.getgroup("scripts/test-host")
    group.addoption("--release", choices=images.SUITES)
    group.addoption("--packages", type=Path)
    group.addoption("--upgrade-from", type=Path)
    group.addoption("--soak", type=int)
    group.addoption("--slow-clock", action="store_true")
    group.addoption("--keep", action="store_true")


def pytest_configure(config):
    host.unwind_on_signals()
    config.addinivalue_line("markers", "soak: runs with --soak, and is then all that runs")
    config.addinivalue_line("markers", "slow_clock: the same, with --slow-clock")


def pytest_collection_modifyitems(config, items):
    wanted = {
        "soak": config.getoption("--soak", None) is not None,
        "slow_clock": config.getoption("--slow-clock", False),
    }
    others = [
        item
        for item in items
        if any(bool(item.get_closest_marker(name)) != wanted[name] for name in wanted)
    ]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test fails if the host's kernel has complained since the one before."""
    try:
        result = yield
    finally:
        log = item.funcargs.get("kernel_log")
        complaints = log.complaints() if log else []
        item.add_report_section("call", "kernel", "\n".join(complaints))
    assert not complaints, "the host's kernel complained"
    return result


def packages_in(directory):
    """What the README's `apt install` takes."""
    if not (found := sorted(directory.resolve().glob("halite_*.deb"))):
        pytest.exit(f"there is no halite_*.deb in {directory}; run scripts/build-deb")
    return found


@pytest.fixture(scope="session")
def packages(pytestconfig):
    if not pytestconfig.getoption("--release", None):
        pytest.skip("needs a test host: run scripts/test-host")
    return packages_in(pytestconfig.getoption("--packages"))


@pytest.fixture(scope="session")
def old_packages(pytestconfig, packages):
    directory = pytestconfig.getoption("--upgrade-from")
    return packages_in(directory) if directory else packages


@pytest.fixture(scope="session")
def booted(pytestconfig, packages):
    release, keep = pytestconfig.getoption("--release"), pytestconfig.getoption("--keep")
    soak = pytestconfig.getoption("--soak") is not None
    machine = Machine(release, host.BUILD / "test-host" / (release + "-soak" * soak))
    try:
        if keep and machine.alive:
            log = KernelLog(machine.console, skip_old=True)
        else:
            machine.boot(MEMORY_DEBUGGING if soak else "", pytestconfig.getoption("--slow-clock"))
            log = KernelLog(machine.console)
        yield machine, log
        assert not log.complaints(), "the host's kernel complained after the last test"
    finally:
        if not keep:
            machine.close()


@pytest.fixture(autouse=True)
def kernel_log(booted):
    return booted[1]


@pytest.fixture
def machine(booted, packages):
    """The host, with Halite installed."""
    machine = booted[0]
    if not package.is_installed(machine, packages):
        if machine.succeeds("command -v halite"):
            Guest(machine, "web").remove()  # It would go on with another build's QEMU.
        package.install(machine, packages)
    yield machine
    machine.limit_reads(0)


@pytest.fixture
def web(machine):
    """A domain that runs with Halite."""
    web = Guest(machine, "web")
    if web.state() != "running" or not machine.succeeds("halite status web"):
        guest.upload(machine)
        web.remove()
        web.define().halite("enable")
        web.start()
    return web


@pytest.fixture
def new_guest(machine):
    """Makes a Guest, not yet defined, and removes it after the test."""
    made = []

    def make(name, user="root"):
        guest.upload(machine)
        made.append(Guest(machine, name, user))
        made[-1].remove()
        return made[-1]

    yield make
    for each in made:
        each.remove()


@pytest.fixture(scope="session", params=s3.SERVERS)
def s3_server(request):
    if problem := s3.SERVERS[request.param].missing():
        pytest.skip(f"needs {problem}")
    with s3.SERVERS[request.param]() as server:
        yield server


@pytest.fixture
def bucket(machine, s3_server):
    """Root's profile leads to it, as in docs/backup.md."""
    profile = (
        f"[default]\nendpoint_url = http://{RELAY}\nregion = {s3.REGION}\n"
        f"aws_access_key_id = {s3.KEY_ID}\naws_secret_access_key = {s3.SECRET}\n"
    )
    machine.run("mkdir -p -m 700 ~/.aws; cat >~/.aws/config", stdin=profile.encode())
    machine.relay(s3_server.port)
    yield s3.Bucket(s3_server)
    machine.relay(None)
    machine.run("rm -r ~/.aws")


@pytest.fixture(params=["plain", "encrypted"])
def key(request, machine):
    """The option that names a new key, or nothing."""
    machine.run(f"(umask 077; printf {os.urandom(32).hex()} >/root/fleet.key)")
    yield "--key-file=/root/fleet.key" * (request.param == "encrypted")
    machine.run("rm /root/fleet.key")
