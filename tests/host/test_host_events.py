# SPDX-License-Identifier: LGPL-2.1-or-later
"""Guests live through what happens to their host: halited's death, an upgrade and a reboot."""

import json
import re

from host_steps import (
    assert_restored_lazily,
    begin_slow_restore,
    checkpoint_and_return,
    evict,
    run_workload,
)

from workloads import host
from workloads.realhost import package
from workloads.realhost.machine import SLOW_DIRECTORY, TIMEOUT_S


def main_pid(machine):
    return int(machine.run("systemctl show --value -p MainPID halited"))


def test_halited_killed_in_mid_restore(web, machine):
    """QEMU takes over, its progress does not fall back, and systemd starts a new halited."""

    def percent():
        said = web.run("halite status web || true")
        return int(re.findall(r"restore: active, lazy, (\d+)%", said)[0])

    def no_longer_halited():
        restore = web.status()["restore"]
        return (restore["status"], restore["engine"]) != ("active", "daemon")

    digest = begin_slow_restore(web, hands_over=False)
    host.wait_for(lambda: percent() >= 5, "halited to get somewhere", TIMEOUT_S, interval=5)
    # With a cold cache, QEMU cannot catch up by reading again what halited has read.
    evict(web, f"{SLOW_DIRECTORY}/web.sav")
    killed, before = main_pid(machine), percent()
    machine.run("systemctl kill --signal=KILL halited")
    host.wait_for(no_longer_halited, "QEMU to take over", TIMEOUT_S, interval=1)
    after = percent()
    machine.limit_reads(0)
    assert_restored_lazily(web, digest, engine="qemu")
    assert after >= before
    host.wait_for(lambda: main_pid(machine) not in (0, killed), "a new halited", interval=1)
    web.halite("doctor")


def test_halited_restarted_in_mid_restore(web, machine):
    """The restore's worker carries on."""
    digest = begin_slow_restore(web, hands_over=False)
    stopped = main_pid(machine)
    machine.run("systemctl restart halited")
    assert main_pid(machine) not in (0, stopped)
    assert web.status()["restore"]["status"] == "active"
    machine.limit_reads(0)
    assert_restored_lazily(web, digest)


def test_qemu_killed_while_kvm_waits_for_a_page(machine):
    assert "30 guests were killed" in run_workload(machine, "killed", 30, timeout=1800)


def test_recover_from_a_copy_that_apparmor_hides_from_qemu(web):
    digest = begin_slow_restore(web, copy="/root/copy.sav", hands_over=False)
    web.halite("recover", "/root/copy.sav")
    assert_restored_lazily(web, digest, engine="qemu")


def test_journal_lines_have_their_prefix_once(web, machine):
    machine.run("systemctl restart halited; halite doctor web; journalctl --sync")
    run = machine.run("systemctl show --value -p InvocationID halited").strip()
    lines = machine.run(f"journalctl --quiet _SYSTEMD_INVOCATION_ID={run}").splitlines()
    assert lines
    assert [line for line in lines if line.count("halited[") != 1] == []


def test_upgrade_with_guests_running(web, machine, new_guest, packages, old_packages, kernel_log):
    """One guest is in mid-restore, and both go on with the QEMU that they had."""
    if old_packages != packages:
        package.install(machine, old_packages)
        # Some releases hold a guest back until its image is sure to arrive within this time.
        machine.run("sysctl fs.lease-break-time=100000")
    db = new_guest("db").define()
    db.halite("enable")
    db_digest = db.start().digest()
    package.offer(machine, packages)
    web_digest = begin_slow_restore(web)
    # Only the new package answers for its AppArmor rules.
    complaints = kernel_log.complaints()
    assert not [line for line in complaints if old_packages == packages or "DENIED" not in line]
    pids, daemon = (web.pid(), db.pid()), main_pid(machine)

    package.install_offered(machine)
    assert web.status()["restore"]["status"] == "active"
    machine.limit_reads(0)

    assert main_pid(machine) not in (0, daemon)
    assert (web.pid(), db.pid()) == pids
    assert db.run(f"readlink /proc/{db.pid()}/exe").endswith("(deleted)")
    assert_restored_lazily(web, web_digest)
    machine.run("sysctl fs.lease-break-time=45")
    assert db.digest() == db_digest
    load_module = {"execute": "device-list-properties", "arguments": {"typename": "usb-redir"}}
    assert "chardev" in web.virsh("qemu-monitor-command", json.dumps(load_module))
    checkpoint_and_return(db, "/root/db.sav")


def test_reboot_with_libvirt_guests(web, machine):
    digest = web.scribble()
    machine.run(
        "printf 'ON_SHUTDOWN=suspend\\nON_BOOT=start\\n' >/etc/default/libvirt-guests\n"
        "systemctl is-active libvirt-guests"
    )
    machine.reboot()
    assert web.state() == "running"
    assert_restored_lazily(web, digest)
