# SPDX-License-Identifier: LGPL-2.1-or-later
"""What a user can do to a domain, and what must follow.

The rule is that a state lasts, exactly, until a command is asked to discard it. The states are the
domain and each clone, whether active, saved, shut off or undefined; and each checkpoint, whether in
the catalogue, in a file or pushed. Nothing here knows how Halite stores them.

A step that takes `kill` has its command killed after that many calls that change something, if it
makes so many. It may then have happened or not, but the next command has to make it one of the two.
"""

import dataclasses
import itertools
import json
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any
from xml.etree import ElementTree

from workloads import host, preload
from workloads.domains import Domain, SyntheticDomain, wait_for_boot
from workloads.libvirtd import Argument, Libvirtd
from workloads.model.guest import Chain, Guest, Instant, Save, chains_in
from workloads.model.history import History

KILLER = host.ROOT / "tests/vm/cli/kill-at-step.c"
# For the argument that gives QEMU the domain's configuration file.
TRUST = "--trust-definition"


@dataclass
class CheckpointFile:
    path: Path
    instant: Instant
    is_used: bool = False  # virsh restore has run a guest on the overlays that it names
    is_written: bool = False  # and that guest has written to them


class Clone(Guest):
    template = ""
    outlived_template = False


class Steps:
    """`log` has the commands so far."""

    def __init__(self, virt: Libvirtd, accel: str, seed: int) -> None:
        self.virt = virt
        domain = SyntheticDomain(virt, f"g{seed}")
        self.configuration = domain.directory.with_suffix(".ign")
        self.configuration.write_text("{}")
        extra = (
            "<commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'><arg value='-fw_cfg'/>"
            f"<arg value='name=opt/org.example/config,file={self.configuration}'/></commandline>"
        )
        self.main = History(domain, accel, seed, extra=extra)
        self.name, self.random = domain.name, self.main.random
        self.clones: list[Clone] = []
        self.files: list[CheckpointFile] = []
        self.log: list[str] = []
        self._numbers = itertools.count(1)
        self._by_age: list[str] = []  # every checkpoint that the catalogue has had
        self._on_overlays_of: CheckpointFile | None = None
        self._branched_at: CheckpointFile | None = None  # the last that virsh has restored
        self._unwritten_since: str | None = None

    # Running commands

    def _run(self, *argv: Argument, kill: int = 0) -> CompletedProcess[str]:
        words = shlex.join(map(str, argv))
        self.log.append(words)
        # Not a pipe, whose end would wait for all that a killed command has started.
        output = self.virt.directory / "output"
        prefix: list[Argument] = ["sh", "-c", 'exec "$@" >"$0"', output]
        prefix += preload.prefix(KILLER, STEP=kill) if kill else []
        done = self.virt.run(*prefix, *argv, check=False, timeout_s=host.TIMEOUT_S)
        done.stdout = output.read_text()
        output.unlink()
        if done.returncode:
            self.log[-1] += f"  # {f'STEP={kill}: ' * bool(kill)}{' '.join(done.stderr.split())}"
        return done

    def _do(self, *argv: Argument, kill: int = 0) -> str | None:
        """The command's output, or None if it was killed."""
        done = self._run(*argv, kill=kill)
        if "killed after" not in done.stderr:
            assert done.returncode == 0, "the command failed"
            return done.stdout
        if self.random.random() < 0.2:
            self._restart_libvirtd()
        self._unwritten_since = None
        self._do("halite", "prune", self.name)
        return None

    def _refused(self, *argv: Argument, says: str = "") -> None:
        done = self._run(*argv)
        assert done.returncode == 1, "the command should have been refused"
        assert says in done.stderr, f"the refusal should mention {says}"

    def _virsh(self, command: str, guest: Guest, *argv: Argument) -> None:
        self._do("virsh", command, guest.domain.name, *argv)

    def _restart_libvirtd(self) -> None:
        self.log.append("# libvirtd restarts")
        self.virt.start_libvirtd()

    def _new_file(self, stem: str) -> Path:
        return self.virt.directory / f"{self.name}-{stem}{next(self._numbers)}.sav"

    def _url(self, name: str) -> str:
        return f"{self.main.remote}/{self.main.at(name)}"

    # Looking at the outcome

    def _entries(self, *url: Path) -> dict[str, Any]:
        domains = json.loads(self.virt.halite("list", "--json", *url))["domains"]
        ours = (domain for domain in domains if domain["domain"] == self.name)
        entries = (entry for domain in ours for entry in domain["checkpoints"])
        return {entry["name"]: entry for entry in entries if not entry.get("deleted")}

    def _is_listed(self, name: str, *options: str) -> bool:
        return name in self.virt.virsh("list", "--all", "--name", *options).split()

    def _check(self, guest: Guest) -> None:
        guest.check(all_memory=self.random.random() < 0.5)

    def _settle(self, gone: Collection[str] = (), either: Collection[str] = ()) -> None:
        """The catalogue has lost `gone`, and may or may not have `either`. The rest stays."""
        entries = self._entries()
        _agree(self.main.checkpoints, entries, gone, either)
        for clone in self.clones:
            clone.outlived_template |= clone.template not in entries
        # To read them all after every step would take most of the time.
        self.main.check_frozen(list(entries.values())[0 if gone or either else -1 :])
        for guest in (self.main, *self.clones) if gone or either else (self.main,):
            self._check(guest)

    def _settle_remote(self, gone: Collection[str] = (), either: Collection[str] = ()) -> None:
        _agree(self.main.pushed, self._entries(self.main.remote), gone, either)

    def _add(self, name: str, instant: Instant) -> None:
        self.main.checkpoints[name] = instant
        self._by_age.append(name)

    def _all_but_newest(self, names: Iterable[str], count: int) -> set[str]:
        return set(sorted(names, key=self._by_age.index)[:-count]) if count else set()

    def _templates(self) -> tuple[set[str], set[str]]:
        """Those that their clones must keep from deletion, and those that they may."""
        sure = {c.template for c in self.clones if c.is_known and not c.outlived_template}
        return sure, {clone.template for clone in self.clones}

    # The guest, and virsh

    def write(self, guest: Guest, target: str) -> None:
        self.log.append(f"# {guest.domain.name} writes to {target}")
        if target == "memory":
            guest.touch()
            return
        guest.scribble(target)
        if guest is self.main:
            self._unwritten_since = None
            if self._on_overlays_of:
                self._on_overlays_of.is_written = True

    def restart_libvirtd(self) -> None:
        self._restart_libvirtd()
        self._check(self.main)

    def start(self, guest: Guest) -> None:
        """A boot gives up a save that is in a file."""
        self._virsh("start", guest)
        if guest.save and not guest.save.file:
            guest.become(guest.save.instant)
        else:
            guest.become(Instant(guest.instant().disks, wait_for_boot(guest.control())))
        self._check(guest)

    def suspend(self, guest: Guest) -> None:
        self._virsh("suspend", guest)
        guest.is_paused = True

    def resume(self, guest: Guest) -> None:
        self._virsh("resume", guest)
        guest.is_paused = False
        guest.check()

    def destroy(self, guest: Guest) -> None:
        if guest.is_running:
            guest.check()
        self._virsh("destroy", guest)
        other_branch, disks = guest.other_branch, guest.instant().disks
        guest.become(Instant(disks))
        if other_branch and guest.read_disks(guest.chains()) != disks:
            self._boot_other_branch(Instant(other_branch))
        elif other_branch:
            self._on_overlays_of = self._unwritten_since = None
        if isinstance(guest, Clone) and not guest.is_defined:
            self.clones.remove(guest)
        self._check(guest)

    def _boot_other_branch(self, other: Instant) -> None:
        """The definition has not followed virsh restore, so a boot must not lose the writes."""
        file, self._on_overlays_of = self._branched_at, None
        assert file
        if self.main.disks == file.instant.disks:
            self._unwritten_since = None
            self.main.become(other)
        elif self._run("virsh", "start", self.name).returncode:
            self.restore_file(file)
        else:
            self.main.accesses = wait_for_boot(self.main.control())

    def undefine(self, guest: Guest) -> None:
        self._virsh("undefine", guest)
        guest.is_defined = False

    def define(self, guest: Guest) -> None:
        """Makes a transient domain persistent."""
        self.log.append(f"virsh dumpxml {guest.domain.name} | virsh define /dev/stdin")
        self.virt.define(guest.domain.virsh("dumpxml"))
        guest.is_defined = True

    def save(self, guest: Guest, is_managed: bool = False) -> None:
        save = Save(guest.instant(), None if is_managed else self._new_file("save"))
        if save.file:
            self._virsh("save", guest, save.file)
        else:
            self._virsh("managedsave", guest)
        guest.become(Instant(save.instant.disks))
        guest.save = save

    def restore_save(self, guest: Guest, program: str = "virsh") -> None:
        assert guest.save and guest.save.file
        self._do(program, "restore", guest.save.file)
        guest.become(guest.save.instant)
        self._check(guest)

    def remove_managed_save(self, guest: Guest) -> None:
        self._virsh("managedsave-remove", guest)
        guest.save = None

    # Checkpoints in the catalogue

    def checkpoint(self, kill: int = 0) -> None:
        name = f"c{next(self._numbers)}"
        command = ("halite", "checkpoint", self.name, f"--name={name}", "--trace-ms=0")
        if self.main.save:
            self._refused(*command)
            self._settle()
            return
        is_done = self._do(*command, kill=kill) is not None
        self._add(name, self.main.instant())
        self._settle(either=() if is_done else [name])
        if name in self.main.checkpoints:
            self._on_overlays_of, self._unwritten_since = None, name if is_done else None

    def restore(self, name: str, *options: str, is_pushed: bool = False, kill: int = 0) -> None:
        main, old, is_forced = self.main, self.main.instant(), "--force" in options
        new = (main.pushed if is_pushed else main.checkpoints)[name]
        source = (self._url(name), TRUST) if is_pushed else (main.at(name),)
        command = ("halite", "restore", "--json", *options, *source)
        perhaps_pulled = [name] if name not in main.checkpoints else []
        main.checkpoints[name] = new
        if not is_forced and (main.is_active or main.save):
            self._refused(*command, says="save" if main.save else "--force")
            self._settle(either=perhaps_pulled)
            return
        # Even --force leaves these to virsh.
        if main.save and not main.save.file:
            self._refused(*command, says="virsh managedsave-remove")
            self.remove_managed_save(main)
        elif main.is_active and not main.is_defined and new.accesses is None:
            self._refused(*command, says="virsh destroy")
            self.destroy(main)
            old = main.instant()
        if "--paused" in options:
            new = dataclasses.replace(new, is_paused=True)
        # If the two look alike, there would be no telling which of them a kill has left.
        is_alike = (old.state, old.disks) == (new.state, new.disks)
        said = self._do(*command, kill=0 if is_alike else kill)

        kept = [entry for entry in self._entries() if entry not in main.checkpoints]
        if kept:
            assert not is_forced and len(kept) == 1, f"nobody asked for {kept}"
            assert kept[0].startswith("before-restore-"), f"nobody asked for {kept}"
            assert self._unwritten_since not in main.checkpoints, "there was nothing to keep"
            self._add(kept[0], old)
        if said is not None or self._looks_like(new):
            states = (*main.checkpoints.values(), *(file.instant for file in self.files))
            is_safe = any(state.disks == old.disks for state in states)
            assert is_forced or is_safe, "what the guest had written is in no checkpoint"
            if said is not None and not is_safe:
                assert "discard" in said or "stays" in said, f"no word of the old disks: {said}"
            main.become(new)
            self._on_overlays_of, self._unwritten_since = None, name
        if said is not None:
            assert json.loads(said).get("kept") == (kept[0] if kept else None), said
        main.is_defined = self._is_listed(self.name, "--persistent")
        self._settle(either=perhaps_pulled if said is None else ())

    def _looks_like(self, instant: Instant) -> bool:
        return (
            self._is_listed(self.name)
            and self.main.domain.state() == instant.state
            and self.main.read_disks(self.main.chains()) == instant.disks
        )

    def fail_to_restore(self, name: str) -> None:
        """QEMU cannot start, for want of a file that only its arguments name."""
        self.log.append(f"# {self.configuration} is away during the next command")
        away = self.configuration.rename(self.configuration.with_suffix(".away"))
        self._refused("halite", "restore", "--force", self.main.at(name))
        away.rename(self.configuration)
        self._settle()

    def delete(self, *names: str, kill: int = 0) -> None:
        command = ("halite", "delete", *map(self.main.at, names))
        sure, possible = self._templates()
        if sure.intersection(names):
            self._refused(*command, says="clone")
            self._settle()
        elif possible.intersection(names):
            done = self._run(*command)
            assert done.returncode == 0 or "clone" in done.stderr, "the command failed"
            self._settle(gone=() if done.returncode else names)
        elif self._do(*command, kill=kill) is None:
            self._settle(either=names)
        else:
            self._settle(gone=names)

    def prune(self, count: int = 0, kill: int = 0) -> None:
        rule = [f"--keep-last={count}"] if count else []
        sure, possible = self._templates()
        doomed = self._all_but_newest(self.main.checkpoints, count) - sure
        if self._do("halite", "prune", self.name, *rule, kill=kill) is None:
            self._settle(either=doomed)
        else:
            self._settle(gone=doomed - possible, either=doomed & possible)

    # Checkpoint files

    def _chains_of(self, file: CheckpointFile) -> Iterable[Chain]:
        xml = self.virt.virsh("save-image-dumpxml", file.path)
        return chains_in(ElementTree.fromstring(xml)).values()

    def checkpoint_to_file(self, kill: int = 0) -> None:
        path = self._new_file("checkpoint")
        said = self._do("halite", "checkpoint", self.name, path, "--trace-ms=0", kill=kill)
        if said is None and self.main.is_running and self.main.domain.state() == "paused":
            self._virsh("resume", self.main)
        if said is not None or path.exists():
            self.files.append(CheckpointFile(path, self.main.instant()))
        self._on_overlays_of = self._unwritten_since = None
        self._settle()

    def restore_file(self, file: CheckpointFile) -> None:
        self._do("halite", "restore", "--force", file.path)
        self.main.become(file.instant)
        self._on_overlays_of = self._unwritten_since = None
        self.main.is_defined = self._is_listed(self.name, "--persistent")
        self._settle()

    def virsh_restore_file(self, file: CheckpointFile) -> None:
        """It has to work once, and never after the guest has written."""
        is_there = all(path.exists() for chain in self._chains_of(file) for path, _ in chain)
        done = self._run("virsh", "restore", file.path)
        if done.returncode:
            assert file.is_used, "the command failed"
            assert "halite restore" in done.stderr or not is_there, "it gives no remedy"
        else:
            assert not file.is_written, "old memory runs over a disk that has changed"
            defined = self.main.instant().disks
            self.main.become(file.instant)
            self.main.other_branch, file.is_used = defined, True
            self._on_overlays_of = self._branched_at = file
            self._unwritten_since = None
        self._settle()

    def remove_file(self, file: CheckpointFile) -> None:
        overlays = [] if file.is_used else [chain[0][0] for chain in self._chains_of(file)]
        self._do("rm", file.path, *overlays)
        self.files.remove(file)

    # Clones

    def clone(self, name: str, *options: str, elsewhere: bool = False, kill: int = 0) -> None:
        domain = Domain(self.virt, f"{self.name}-clone{next(self._numbers)}")
        options += (f"--overlay-dir={domain.directory}",) if elsewhere else ()
        options += ("--allow-duplicate-identity",)
        said = self._do("halite", "clone", *options, self.main.at(name), domain.name, kill=kill)
        if said is None:
            for command in ("destroy", "undefine"):
                self._run("virsh", command, domain.name)
            self._settle()
            return
        instant = dataclasses.replace(self.main.checkpoints[name], is_paused="--paused" in options)
        clone = Clone(domain, self.random, instant)
        clone.template, clone.is_defined = name, "--ephemeral" not in options
        self.clones.append(clone)
        self._check(clone)

    def remove_clone(self, clone: Clone) -> None:
        """One that is defined, and shut off."""
        overlays = [chain[0][0] for chain in clone.chains().values()]
        self._virsh("undefine", clone, "--managed-save")
        self._do("rm", *overlays)
        self.clones.remove(clone)

    # The remote

    def push(self, name: str, kill: int = 0) -> None:
        # Until one has succeeded, there might be no remote to list.
        kill *= self.main.remote.exists()
        said = self._do("halite", "push", self.main.at(name), self.main.remote, kill=kill)
        self.main.pushed[name] = self.main.checkpoints[name]
        self._settle_remote(either=[name] if said is None else ())

    def pull(self, name: str, kill: int = 0) -> None:
        said = self._do("halite", "pull", TRUST, self.main.remote, self.main.at(name), kill=kill)
        is_doubtful = said is None and name not in self.main.checkpoints
        self.main.checkpoints[name] = self.main.pushed[name]
        self._settle(either=[name] if is_doubtful else ())

    def delete_pushed(self, name: str, kill: int = 0) -> None:
        self._drop_pushed({name}, "delete", self._url(name), kill=kill)

    def prune_pushed(self, count: int, kill: int = 0) -> None:
        doomed = self._all_but_newest(self.main.pushed, count)
        self._drop_pushed(doomed, "prune", self.main.remote, f"--keep-last={count}", kill=kill)

    def _drop_pushed(self, names: set[str], *argv: Argument, kill: int) -> None:
        if self._do("halite", *argv, kill=kill) is None:
            self._settle_remote(either=names)
        else:
            self._settle_remote(gone=names)
        if self.main.pushed:
            self.virt.halite("verify", self.main.remote)

    # The end

    def _run_and_check(self, guest: Guest) -> None:
        if guest.save and guest.save.file:
            self.restore_save(guest)
        elif guest.save:
            self.start(guest)
        if guest.is_paused:
            self.resume(guest)
        else:
            guest.check()

    def restore_everything(self) -> None:
        """Each state in turn. What is pushed comes last, with none of it left in the catalogue."""
        main = self.main
        for clone in list(self.clones):
            self._run_and_check(clone)
            if clone.is_active:
                self.destroy(clone)
            if clone.is_defined:
                self.remove_clone(clone)
        self._run_and_check(main)
        if not main.is_active:
            self._keep_disks()
        for name in list(main.checkpoints):
            self.restore(name, "--force")
            self._run_and_check(main)
        for file in self.files:
            self.restore_file(file)
            self._run_and_check(main)
        if main.checkpoints:
            self.delete(*main.checkpoints)
        for name in main.pushed:
            self.restore(name, "--force", is_pushed=True)
            self._run_and_check(main)

    def _keep_disks(self) -> None:
        """Only a restore brings back those of a domain that is undefined."""
        if not self.main.is_defined:
            self.restore(next(iter(self.main.checkpoints)))


def _agree(
    model: dict[str, Instant], found: Collection[str], gone: Iterable[str], either: Iterable[str]
) -> None:
    for name in {*gone, *(name for name in either if name not in found)}:
        del model[name]
    assert set(found) == set(model), f"the checkpoints are {list(found)}, not {list(model)}"
