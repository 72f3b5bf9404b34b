# SPDX-License-Identifier: LGPL-2.1-or-later
"""Short ways to script a scene with the model of workloads/model/."""

from pathlib import Path

from workloads import synthetic
from workloads.domains import Domain
from workloads.model.guest import DISKS
from workloads.model.history import History


class Model(History):
    """Each method does something to the domain, and notes what must follow."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.catalogue = self.virt.directory / "catalogue" / self.domain.virsh("domuuid")

    def start(self):
        self.accesses = self.domain.start().guest.ping()
        return self

    def stop(self):
        self.domain.virsh("destroy")
        self.accesses = None

    def rename(self, name):
        self.domain.virsh("domrename", name)
        self.domain.name = name

    def checkpoint(self, name, *options, skipped=()):
        options += tuple(f"--skip-disk={target}" for target in skipped)
        said = self.halite("checkpoint", self.domain.name, "--trace-ms=0", "--name", name, *options)
        self.checkpoints[name] = self.instant(skipped)
        return said

    def go_to(self, name):
        self.become(self.checkpoints[name])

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

    def check_domain(self):
        self.check()
        now, next_boot = self.chains(), self.chains("--inactive")
        for target in self.disks:
            assert next_boot[target] in (now[target], now[target][:1])
            assert len(now[target]) <= 22
            assert all(self.virt.inside(path).exists() for path, _ in now[target])

    def check_checkpoints(self):
        """Their disks and images, without restoring them; and that there is no other layer."""
        entries = self.listing()["checkpoints"]
        assert [entry["name"] for entry in entries] == list(self.checkpoints)
        self.check_frozen(entries)
        needed = {path for chain in self.chains().values() for path, _ in chain}
        needed |= {Path(path) for e in entries for disk in e["disks"] for path in disk["layers"]}
        unexpected = self.files() ^ {path.name for path in needed}
        assert not unexpected, unexpected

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
