# SPDX-License-Identifier: LGPL-2.1-or-later
"""Checkpoints change a domain's disks, and its AppArmor profile has to follow."""

import re
from pathlib import Path

from host_steps import chain, checkpoint, checkpoint_and_return

FIRMWARE = Path("/usr/share/OVMF")


def checkpoint_with_no_profile_load_in_its_pause(guest, path):
    """Compiling the domain's profile would take many times as long as the rest of the pause."""
    name = guest.name
    guest.run(
        "rm -f /run/events; systemd-run --collect --unit=events -pStandardOutput=file:/run/events"
        f" stdbuf -oL virsh qemu-monitor-event {name} --loop\n"
        f"until grep -qs RESUME /run/events; do virsh suspend {name}; virsh resume {name}; done"
    )
    try:
        began = float(guest.run("date +%s.%N"))
        report = checkpoint(guest, path)
    finally:
        events = guest.run("systemctl stop events; cat /run/events")

    def since(pattern, text):
        return [float(stamp) for stamp in re.findall(pattern, text) if float(stamp) > began]

    stops, resumes = (since(rf"{event} at ([\d.]+)", events) for event in ("STOP", "RESUME"))
    stop, resume = min(stops), max(resumes)
    loads = since(r'audit\(([\d.]+):.*operation="profile_replace"', guest.run("dmesg"))
    print(f"paused for {resume - stop:.2f} s, of which {report['save']['pause-us']} us in QEMU")
    assert loads, "the profile has to take in the overlay at some time"
    assert not [load for load in loads if stop < load < resume]


def test_checkpoint_and_restore(web):
    checkpoint_and_return(web, "/root/checkpoint.sav")


def test_apparmor_loads_no_profile_in_the_pause(web):
    checkpoint_with_no_profile_load_in_its_pause(web, "/root/checkpoint.sav")


def test_a_failed_checkpoint_merges_its_overlay_back(web):
    digest, before = web.scribble(), chain(web)
    web.run("mount --mkdir -t tmpfs -o size=1M tmpfs /mnt/small")
    try:
        failed = web.machine.attempt("halite checkpoint web /mnt/small/checkpoint.sav")
    finally:
        web.run("umount /mnt/small")
    assert failed.returncode == 1 and "No space left" in failed.stderr
    assert chain(web) == before, failed.stderr
    assert web.digest() == digest
    web.scribble()


def test_blockpull_shortens_the_chain(web):
    digest = web.scribble()
    while len(chain(web)) < 3:
        checkpoint(web, "/root/checkpoint.sav")
    web.virsh("blockpull", "vda", "--wait")
    assert len(chain(web)) == 1
    assert web.digest() == digest


def test_the_domain_starts_again_after_a_checkpoint(new_guest):
    """The profile must cover every layer of the disk, down to the base image."""
    cold = new_guest("cold").define()
    cold.halite("enable")
    cold.virsh("start", "--paused")
    checkpoint(cold, f"{cold.directory}/cold.checkpoint")
    layers = chain(cold)
    cold.virsh("destroy")
    cold.virsh("start", "--paused")
    assert chain(cold) == layers and len(layers) == 3


def test_a_uefi_domain_with_two_disks(machine, new_guest):
    """Its firmware gets nowhere in the time, so the guest checks nothing."""
    machine.upload(FIRMWARE, str(FIRMWARE), "OVMF_CODE_4M.fd", "OVMF_VARS_4M.fd")
    uefi = new_guest("uefi").define()
    uefi.halite("enable")
    data = f"{uefi.directory}/uefi.data"
    uefi.run(f"truncate --size=1M {data}; virsh attach-disk --config uefi {data} vdb")
    firmware = (
        f"<loader readonly='yes' type='pflash'>{FIRMWARE}/OVMF_CODE_4M.fd</loader>"
        f"<nvram template='{FIRMWARE}/OVMF_VARS_4M.fd'/>"
    )
    uefi.redefine(uefi.virsh("dumpxml").replace("</os>", f"{firmware}</os>"))
    uefi.virsh("start", "--paused")
    path = f"{uefi.directory}/uefi.checkpoint"
    checkpoint_with_no_profile_load_in_its_pause(uefi, path)
    uefi.virsh("suspend")
    uefi.run(f"halite restore --force --paused {path}")
    restore = uefi.wait_restored()
    assert (uefi.state(), restore["status"], restore["mode"]) == ("paused", "completed", "lazy")
    uefi.virsh("destroy")
    uefi.virsh("start", "--paused")
