# SPDX-License-Identifier: LGPL-2.1-or-later
"""Domains on shared and hugetlb memory, and what halite doctor says of them."""

import json

import pytest

MEMFD = "<source type='memfd'/><access mode='shared'/>"
VHOST_USER = (
    "<interface type='vhostuser'><source type='unix' path='/nonexistent' mode='client'/>"
    "<model type='virtio'/></interface>"
)


def define(domain, accel, backing, devices=""):
    extra = f"<memoryBacking>{backing}</memoryBacking>"
    return domain.define(accel, memory_mib=64, extra=extra, devices=devices).enable()


def doctor(domain):
    done = domain.libvirtd.run("halite", "doctor", "--json", domain.name, check=False)
    report = json.loads(done.stdout)
    (memory,) = (check["detail"] for check in report["checks"] if check["check"] == "memory")
    return report["lazy-save"], report["lazy-restore"], memory


@pytest.mark.parametrize(
    ("backing", "devices", "lazy", "words"),
    [
        (MEMFD, "", (True, True), "lazily"),
        ("<hugepages/>", "", (True, True), "lazily"),
        ("<hugepages><page size='2' unit='M'/></hugepages>" + MEMFD, "", (True, True), "lazily"),
        ("<hugepages><page size='1' unit='G'/></hugepages>", "", (False, False), "of 2 MiB"),
        ("<access mode='shared'/>", "", (False, False), "<source type='memfd'/>"),
        ("<source type='memfd'/><access mode='private'/>", "", (False, False), "private memfd"),
        (MEMFD, VHOST_USER, (False, True), "vhost-user"),
    ],
    ids=["memfd", "hugetlb", "2m-shared", "1g", "file", "private-memfd", "vhost-user"],
)
def test_doctor_judges_a_definition(new_domain, backing, devices, lazy, words):
    *verdict, detail = doctor(define(new_domain(), "tcg", backing, devices))
    assert tuple(verdict) == lazy and words in detail


def test_a_domain_on_a_memfd_is_checkpointed_and_restored_lazily(virt, new_domain, best_accel):
    domain = define(new_domain(), best_accel, MEMFD).start()
    assert doctor(domain)[:2] == (True, True)
    path = domain.directory / "checkpoint"
    assert json.loads(domain.halite("checkpoint", "--json", path))["save"]["mode"] == "lazy"
    virt.halite("restore", "--force", path)
    domain.guest.check()
    restore = domain.status()["restore"]
    assert (restore["mode"], restore["engine"]) == ("lazy", "daemon")
