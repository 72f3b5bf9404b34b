# SPDX-License-Identifier: LGPL-2.1-or-later
"""Fixtures for the tests under libvirt. Each module gets a libvirtd of its own."""

import contextlib
import os

import pytest
from accelerators import debian_accel

from workloads import host, libvirtd
from workloads.domains import DebianDomain, SyntheticDomain, disk_xml

# scripts/test-libvirt brings a libvirt that has the sparse format.
FORMATS = ["raw", "sparse"] if os.environ.get("HALITE_LIBVIRT_ROOT") else ["raw"]


@pytest.fixture(scope="session")
def make_libvirtd(halite_qemu, stock_qemu):
    """make_libvirtd(**options) gives a Libvirtd with Halite's programs."""
    if problem := libvirtd.missing():
        pytest.skip(f"needs {problem}")
    return lambda **options: libvirtd.Libvirtd(host.BUILD / "bin", **options)


@pytest.fixture(scope="module", params=FORMATS)
def save_format(request):
    return request.param


@pytest.fixture(scope="module")
def virt(make_libvirtd, save_format):
    with make_libvirtd(qemu_conf={"save_image_format": save_format}) as daemon:
        yield daemon


@pytest.fixture
def new_domain(virt):
    """new_domain(kind, name) gives a Domain, not yet defined, that the test's end removes."""
    with contextlib.ExitStack() as stack:

        def make(kind=SyntheticDomain, name=None):
            domain = kind(virt, name)
            stack.callback(domain.remove)
            stack.callback(lambda: print(f"QEMU said: {virt.log(domain.name)[-1500:]}"))
            return domain

        yield make


@pytest.fixture
def domain(new_domain, best_accel):
    """The bare-metal guest, running with Halite."""
    return new_domain().define(best_accel).enable().start()


@pytest.fixture
def with_disk(new_domain, best_accel):
    """with_disk(...) gives the bare-metal guest with a disk, running with Halite."""

    def make(form="qcow2", extra="", name=None, file="disk.img", **options):
        domain = new_domain(name=name)
        disk = disk_xml(domain.new_disk(file, form), form=form, extra=extra)
        devices = disk + options.pop("devices", lambda _: "")(domain)
        return domain.define(best_accel, devices=devices, **options).enable().start()

    return make


@pytest.fixture
def debian_domain(new_domain):
    return new_domain(DebianDomain).define(debian_accel()).enable().start()


@pytest.fixture
def refused(virt):
    """refused(*arguments, says=...) runs halite, which must fail with those words."""

    def run(*arguments, says, status=1, **options):
        done = virt.run("halite", *arguments, check=False, **options)
        assert done.returncode == status, done.stdout + done.stderr
        assert says in done.stderr

    return run


@pytest.fixture
def far(make_libvirtd, save_format):
    """A second host."""
    with make_libvirtd(qemu_conf={"save_image_format": save_format}) as daemon:
        yield daemon


@pytest.fixture
def shut_off(new_domain):
    """A domain that has never run, with 8 MiB of noise on its disk."""
    domain = new_domain()
    (domain.directory / "disk").write_bytes(os.urandom(8 * host.MIB))
    return domain.define("tcg", devices=disk_xml(domain.directory / "disk", form="raw"))
