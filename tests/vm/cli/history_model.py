# SPDX-License-Identifier: LGPL-2.1-or-later
"""A domain with two disks, and what each of its checkpoints must hold."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from workloads import synthetic
from workloads.domains import Domain, disk_xml

DISK_BYTES = 4 << 20
DISKS = {"vda": ("system.qcow2", "qcow2"), "vdb": ("data.img", "raw")}


@dataclass
class Instant:
    disks: dict  # the bytes of each that was not left out
    accesses: list | None  # None for a domain that is shut off


class Model:
    """Each method does something to the domain, and notes what must follow."""

    def __init__(self, domain, accel, seed=0, directory=None, targets=tuple(DISKS)):
        self.domain, self.virt, self.random = domain, domain.libvirtd, random.Random(seed)
        self.directory = directory or domain.directory
        devices = ""
        for target in targets:
            name, form = DISKS[target]
            self.virt.run("qemu-img", "create", "-f", form, self.directory / name, DISK_BYTES)
            devices += disk_xml(self.directory / name, target, form)
        workload = synthetic.Workload(idle=True, fill_mib=2, stride=1)
        domain.define(accel, workload, memory_mib=32, devices=devices).enable()
        self.catalogue = self.virt.directory / "catalogue" / domain.virsh("domuuid")
        self.disks = {target: bytearray(DISK_BYTES) for target in targets}
        self.remote = domain.directory.with_suffix(".pushed")
        self.accesses = None
        self.checkpoints, self.pushed, self.last_writes = {}, {}, {}

    @property
    def is_running(self):
        return self.accesses is not None

    def at(self, name):
        return f"{self.domain.name}@{name}"

    def start(self):
        self.accesses = self.domain.start().guest.ping()
        return self

    def stop(self):
        self.domain.virsh("destroy")
        self.accesses = None

    def rename(self, name):
        self.domain.virsh("domrename", name)
        self.domain.name = name

    def work(self):
        """Changes memory. Writes across clusters, and wipes or overwrites the last such write."""
        for target in self.disks:
            length = self.random.choice((512, 64 << 10, 200 << 10))
            start = self.random.randrange((DISK_BYTES // 2) >> 15) << 15
            again = (self.random.choice((0, 0x55)), *self.last_writes.get(target, (0, 512)))
            self.write(target, again, (self.random.randrange(1, 256), start, length))
            self.last_writes[target] = (start + self.random.choice((0, 0, 32 << 10)), length)
        if self.is_running:
            self.accesses = self.domain.guest.touch(self.random.randrange(1, 200))

    def write(self, target, *fills):
        """Each fill is a byte, a start and a length."""
        commands = []
        for byte, start, length in fills:
            self.disks[target][start : start + length] = bytes([byte]) * length
            commands += [f"write {f'-P {byte}' if byte else '-z'} {start} {length}"]
        self._write(list(DISKS).index(target), target, [*commands, "flush"])

    def _write(self, number, target, commands):
        if not self.is_running:
            path, form = self.chains()[target][0]
            self.virt.run("qemu-io", "-f", form, *(f"-c{command}" for command in commands), path)
            return
        # As the guest would; the bare-metal one has no disk driver.
        device = f"/machine/peripheral/virtio-disk{number}/virtio-backend"
        prefix = f"qemu-monitor-command '{self.domain.name}' --hmp"
        self.virt.virsh(";".join(f"""{prefix} 'qemu-io -d {device} "{c}"'""" for c in commands))

    def instant(self, skipped=()):
        disks = {t: bytes(data) for t, data in self.disks.items() if t not in skipped}
        return Instant(disks, self.accesses)

    def checkpoint(self, name, *options, skipped=()):
        options += tuple(f"--skip-disk={target}" for target in skipped)
        said = self.halite("checkpoint", self.domain.name, "--trace-ms=0", "--name", name, *options)
        self.checkpoints[name] = self.instant(skipped)
        return said

    def go_to(self, name):
        instant = self.checkpoints[name]
        self.disks |= {target: bytearray(data) for target, data in instant.disks.items()}
        self.accesses = instant.accesses

    def restore(self, name, *options):
        said = self.halite("restore", "--force", self.at(name), *options)
        self.go_to(name)
        self.check_domain()
        return said

    def delete(self, *names):
        said = self.halite("delete", *map(self.at, names))
        for name in names:
            del self.checkpoints[name]
        return said

    def push(self, name):
        self.halite("push", self.at(name), self.remote)
        self.pushed[name] = self.checkpoints[name]

    def prune(self, count):
        self.halite("prune", self.domain.name, f"--keep-last={count}")
        self.checkpoints = dict(list(self.checkpoints.items())[-count:])

    def halite(self, *arguments):
        """A command that has nothing to warn of."""
        done = self.virt.run("halite", *arguments)
        assert not done.stderr
        return done.stdout

    def listing(self):
        return json.loads(self.domain.halite("list", "--json"))["domains"][0]

    def chains(self, *options):
        """The path and format of each layer that the domain's XML lists, from the top."""
        chains = {}
        for disk in ElementTree.fromstring(self.domain.virsh("dumpxml", *options)).iter("disk"):
            layers = [disk, *disk.findall(".//backingStore[source]")]
            chains[disk.find("target").get("dev")] = [
                (
                    Path(layer.find("source").get("file")),
                    layer.find("driver" if layer is disk else "format").get("type"),
                )
                for layer in layers
            ]
        return chains

    def reads(self, path):
        flat = self.virt.directory / "flat"
        self.virt.run("qemu-img", "convert", "-U", "-O", "raw", path, flat)
        return flat.read_bytes()

    def reads_as_listed(self, chain):
        """libvirt gives QEMU the chain in the XML, whatever the headers say."""
        node = {}
        for path, form in reversed(chain):
            below = {"backing": node} if node else {}
            node = {"driver": form, "file": {"driver": "file", "filename": str(path)}, **below}
        return self.reads(f"json:{json.dumps(node)}")

    def check_next_boot(self):
        for target, chain in self.chains("--inactive").items():
            is_exact = self.reads_as_listed(chain) == self.disks[target]
            assert is_exact, target

    def check_domain(self):
        assert self.domain.state() == ("running" if self.is_running else "shut off")
        assert not self.is_running or self.domain.guest.check() == self.accesses
        now, next_boot = self.chains(), self.chains("--inactive")
        for target, data in self.disks.items():
            is_exact = self.reads_as_listed(now[target]) == data
            assert is_exact, target
            assert next_boot[target] in (now[target], now[target][:1])
            assert len(now[target]) <= 22
            assert all(self.virt.inside(path).exists() for path, _ in now[target])

    def check_checkpoints(self):
        """Their disks and images, without restoring them; and that there is no other layer."""
        entries = self.listing()["checkpoints"]
        assert [entry["name"] for entry in entries] == list(self.checkpoints)
        needed = {path for chain in self.chains().values() for path, _ in chain}
        for entry in entries:
            disks = self.checkpoints[entry["name"]].disks
            assert [disk["target"] for disk in entry["disks"]] == list(disks)
            for disk in entry["disks"]:
                is_exact = self.reads(disk["layers"][0]) == disks[disk["target"]]
                assert is_exact, (entry["name"], disk["target"])
                needed |= set(map(Path, disk["layers"]))
        assert self.files() == {path.name for path in needed}
        if entries:
            self.halite("verify", "--no-disks", *map(self.at, self.checkpoints))

    def entry(self, name):
        return next(entry for entry in self.listing()["checkpoints"] if entry["name"] == name)

    def take(self, *names):
        """Checkpoints, with work before, between and after them."""
        for name in names:
            self.work()
            self.checkpoint(name)
        self.work()
        return self

    def files(self):
        return {path.name for path in self.virt.inside(self.directory).iterdir()} - {"serial"}

    def check_all_by_restoring(self):
        self.halite("verify", *map(self.at, self.checkpoints))
        for name in self.checkpoints:
            self.restore(name)

    def check_pushed(self, far):
        """By restoring each under another libvirtd, which has none of our files."""
        far.halite("pull", self.remote)
        for name, then in self.pushed.items():
            far.halite("restore", "--force", f"{self.catalogue.name}@{name}")
            for target, data in then.disks.items():
                is_exact = self.reads(Domain(far, self.catalogue.name).disk(target)) == data
                assert is_exact, (name, target)
            if then.accesses is not None:
                (serial,) = far.directory.glob("catalogue/consoles/*.sock")
                assert synthetic.Control(serial).check() == then.accesses, name

    def delete_all(self):
        """Leaves the domain as if it had never had a checkpoint."""
        if self.checkpoints:
            self.delete(*self.checkpoints)
        self.check_domain()
        assert self.files() == {DISKS[target][0] for target in self.disks}
        assert not self.virt.inside(self.catalogue).exists()
