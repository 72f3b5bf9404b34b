# SPDX-License-Identifier: LGPL-2.1-or-later
"""Times halite clone itself: against libvirt's own starts, with --live, and against virt-clone."""

import json
import os
import shutil
import sys
import time
import xml.etree.ElementTree as ElementTree
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from workloads import cloud, debian, host, network
from workloads.bench import pairs
from workloads.bench.reserve import Reserve
from workloads.bench.scenarios import Guest
from workloads.domains import CloudDomain, Domain, SyntheticDomain, disk_xml
from workloads.libvirtd import Libvirtd

_LIBVIRT_RATIO, _LIVE_S, _BOOT_RATIO = 1.25, 1.0, 0.1
_CLOUD_MIB = 2048
_RESERVE_MIB = 2048
_DESTROYERS = 10

T = TypeVar("T")


def width() -> int:
    """How many guests are started at once, as halite clone chooses."""
    return min(2 * len(os.sched_getaffinity(0)), 8)


def _virsh_each(virt: Libvirtd, commands: Sequence[str], at_once: int) -> None:
    """A few connections share the commands, so that virsh's own start counts for little."""
    scripts = ["; ".join(commands[i::at_once]) for i in range(min(at_once, len(commands)))]
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(virt.virsh, scripts))


def _remove(virt: Libvirtd, names: Sequence[str], is_persistent: bool) -> None:
    """Also waits for all that follows from it, so that the next sample starts afresh."""
    script = "destroy {0}; undefine {0}" if is_persistent else "destroy {0}"
    _virsh_each(virt, [script.format(name) for name in names], _DESTROYERS)
    host.wait_for(
        lambda: not virt.processes("halite-template") | virt.processes("halite-serve"),
        "the end of the template and the service",
        interval=0.1,
    )


def _describe_empty(template: Domain, names: Sequence[str]) -> dict[str, Path]:
    """Files with the template's machine, each with a socket and an overlay of its own."""
    root, overlay = ElementTree.fromstring(template.definition()), template.disk(inactive=True)
    (title,), (uuid,) = root.findall("name"), root.findall("uuid")
    (disk,) = root.findall("devices/disk/source")
    root.remove(uuid)
    paths = {name: template.directory / f"{name}.xml" for name in names}
    for name, path in paths.items():
        title.text = name
        for source in root.findall("devices/*[@type='unix']/source"):
            source.set("path", str(path.with_suffix(".serial")))
        disk.set("file", str(shutil.copy(overlay, path.with_suffix(".qcow2"))))
        path.write_bytes(ElementTree.tostring(root))
    return paths


class Commands:
    """Each public method takes the samples for its verdicts. Images are in the page cache."""

    def __init__(self, virt: Libvirtd, rounds: int) -> None:
        self._virt, self._rounds, self._reserve = virt, rounds, Reserve(_RESERVE_MIB)

    def _timed(self, step: Callable[[], T]) -> tuple[float, T]:
        self._reserve.refill()
        with self._reserve.feeding():
            began, result = time.monotonic(), step()
            return time.monotonic() - began, result

    def _take(self, what: str, ways: Mapping[str, Callable[[], float]]) -> list[list[float]]:
        def sample(way: str, _: int) -> float:
            seconds = ways[way]()
            print(f"==> {what}, {way}: {seconds:.3f} s", file=sys.stderr)
            return seconds

        return list(pairs.take(ways, self._rounds, sample).values())

    def _clone_paused(self, *arguments: str | Path, is_persistent: bool = False) -> float:
        command = ("clone", "--json", "--paused", *["--ephemeral"] * (not is_persistent))
        seconds, said = self._timed(lambda: self._virt.halite(*command, *arguments))
        made = json.loads(said)["clones"]
        assert all(entry["shared"] for entry in made), "a clone is private"
        _remove(self._virt, [entry["name"] for entry in made], is_persistent)
        return seconds

    def _start_empty(self, template: Domain, count: int, is_persistent: bool) -> float:
        virt, names = self._virt, [f"empty-{number}" for number in range(count)]
        script = "define {1}; start --paused {0}" if is_persistent else "create --paused {1}"
        commands = [script.format(n, path) for n, path in _describe_empty(template, names).items()]
        seconds, _ = self._timed(lambda: _virsh_each(virt, commands, width()))
        assert set(names) <= set(virt.virsh("list", "--name", "--state-paused").split())
        _remove(virt, names, is_persistent)
        return seconds

    def _start_bare_metal(self, guest: Guest) -> SyntheticDomain:
        domain = SyntheticDomain(self._virt)
        disk = disk_xml(domain.new_disk("disk.qcow2"))
        domain.define(guest.accel, guest.workload, memory_mib=guest.memory_mib, devices=disk)
        return domain.enable().start()

    def against_libvirt(
        self, guest: Guest, counts: Sequence[int], is_persistent: bool
    ) -> list[pairs.Verdict]:
        template = self._start_bare_metal(guest)
        template.guest.run()
        template.halite("checkpoint", "--name=warm")
        template.virsh("destroy")

        def judge(count: int) -> pairs.Verdict:
            what = f"{count} paused {'persistent' if is_persistent else 'ephemeral'} clones"
            arguments = (f"--count={count}", f"{template.name}@warm", "clone")
            ways = {
                "halite clone": lambda: self._clone_paused(*arguments, is_persistent=is_persistent),
                "virsh": lambda: self._start_empty(template, count, is_persistent),
            }
            ours, theirs = self._take(what, ways)
            return pairs.judge(f"Time (s) for {what}, to virsh", ours, theirs, _LIBVIRT_RATIO)

        return [judge(count) for count in counts]

    def _added_by_live(self, parent: Domain, source: str | Path, what: str) -> pairs.Verdict:
        def fork() -> float:
            seconds = self._clone_paused("--live", parent.name, "fork")
            self._virt.halite("status", "--wait", parent.name)
            return seconds

        ways = {"--live": fork, "a checkpoint": lambda: self._clone_paused(source, "clone")}
        added = [ours - theirs for ours, theirs in zip(*self._take(what, ways), strict=True)]
        return pairs.judge(f"Time (s) that --live adds, {what}", added, [1.0] * len(added), _LIVE_S)

    def _live(self, parent: Domain, label: str) -> list[pairs.Verdict]:
        """Leaves the checkpoint "warm". Before that, a fork has no image to borrow memory from."""
        parent.halite("checkpoint", path := parent.directory / "warm.sav", "--wait")
        first = self._added_by_live(parent, path, f"{label}, with no checkpoint")
        parent.halite("checkpoint", "--name=warm", "--wait")
        later = self._added_by_live(parent, f"{parent.name}@warm", f"{label}, with a checkpoint")
        return [first, later]

    def live(self, guest: Guest) -> list[pairs.Verdict]:
        parent = self._start_bare_metal(guest)
        verdicts = self._live(parent, f"bare metal of {guest.memory_mib} MiB")
        parent.virsh("destroy")
        return verdicts

    def _clone_until_reachable(self, template: Domain) -> float:
        def start() -> dict[str, object]:
            arguments = ("--json", "--ephemeral", f"{template.name}@warm", "clone")
            (entry,) = json.loads(self._virt.halite("clone", *arguments))["clones"]
            CloudDomain(self._virt, "clone").wait_ssh()
            return dict(entry)

        seconds, entry = self._timed(start)
        print(f"==> start {entry['start_ms']} ms, finish {entry['finish_ms']} ms", file=sys.stderr)
        _remove(self._virt, ["clone"], is_persistent=False)
        return seconds

    def _boot_until_reachable(self, original: Domain, mac: str) -> float:
        """A seed of its own has cloud-init give it what a clone gets: keys, a name and a lease."""
        copy = CloudDomain(self._virt, "copy")
        cloud.make_seed(original.directory / "seed.iso", copy.name, mac)

        def start() -> None:
            names = ("--original", original.name, "--name", copy.name)
            self._virt.run("virt-clone", *names, "--mac", mac, "--file", copy.directory / "disk")
            copy.virsh("start")
            copy.wait_ssh()

        seconds, _ = self._timed(start)
        copy.remove()
        return seconds

    def cloud(self, stp: bool) -> list[pairs.Verdict]:
        network.start(self._virt, stp)
        accel, macs = debian.best_accel(), (f"52:54:00:c1:0e:{n:02x}" for n in range(256))
        template = CloudDomain(self._virt).define(accel, memory_mib=_CLOUD_MIB).enable().start()
        verdicts = self._live(template, f"a cloud image of {_CLOUD_MIB} MiB")
        template.virsh("destroy")
        original = CloudDomain(self._virt).define(accel, memory_mib=_CLOUD_MIB, new_mac=next(macs))
        original.enable()
        ways = {
            "halite clone": lambda: self._clone_until_reachable(template),
            "virt-clone": lambda: self._boot_until_reachable(original, next(macs)),
        }
        ours, theirs = self._take("a cloud image", ways)
        what = "Time (s) until SSH answers, to virt-clone and a boot"
        return [*verdicts, pairs.judge(what, ours, theirs, _BOOT_RATIO)]
