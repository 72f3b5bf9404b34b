# SPDX-License-Identifier: LGPL-2.1-or-later
"""The soak: seeded cycles of save and restore with faults mixed in, then steps of the model.

For each accelerator, one QEMU and one halited live through all cycles, so that leaks add up.
Each cycle may first spoil a save, then makes a good one, and restores it into a new QEMU under a
fault. Some restores keep their memory packed, and are then saved like the first, spoilt saves and
all. A seed fixes every choice and delay, though not how the threads interleave.

The steps are random commands on a domain under libvirt, after which every state that was not
discarded must restore exactly. With only one of --cycles and --steps, the other is left out.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

from workloads import host, hugetlb, libvirtd, synthetic, usage
from workloads.halited import Halited
from workloads.held_save import HeldSave
from workloads.model import sequence
from workloads.synthetic import SyntheticVM, Workload
from workloads.vm import BACKINGS, Config, Options, Via

MEMORY_MIB = 10
WORKLOAD = Workload(fill_mib=4, idle=True)
PAGES = 512  # for each vCPU
CODECS = ("auto", "none", "lz4", "zlib", "zstd")
SAVE_FAULTS = ("none", "cancel", "reader-leaves", "disk-full", "trace-cancelled", "migrate-fails")
SAVES = ("lazy", "lazy-held", "migrate")
RESTORE_FAULTS = (
    *("none", "no-daemon", "pipe", "overwrite", "unlink", "save-again", "packed", "packed"),
    *("worker-killed", "worker-frozen", "worker-thawed", "daemon-frozen", "daemon-restarted"),
)
DAEMON_TIMEOUT_MS = 100
CYCLES, STEPS = 500, 2000
STEPS_PER_DOMAIN = 125
# Left to itself, malloc keeps freed memory in up to 8 arenas a processor, which looks like a leak.
# So do the stacks of threads that have ended.
THRIFTY_MALLOC = (
    *("env", "MALLOC_ARENA_MAX=1", "MALLOC_MMAP_THRESHOLD_=65536"),
    "GLIBC_TUNABLES=glibc.pthread.stack_cache_size=0",
)
# QEMU's own pool would gain a thread whenever two jobs happened to overlap.
FIXED_POOL = ("-object", "main-loop,id=loop,thread-pool-min=2,thread-pool-max=2")
# What fragmentation may still add after the first cycles.
SLACK_MAPPINGS = 16
SLACK_BYTES = 2 * host.MIB
# The signal that any of the soak's processes has had, if any.
_signalled = multiprocessing.RawValue(ctypes.c_int)


class SoakError(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise SoakError(complaint)


def held_bytes(pid: int, start: int = 0, size: int = 1 << 64) -> int:
    """Anonymous memory. A mapping that khugepaged may fill at any time counts as full."""
    return 1024 * sum(
        int(fields["Size" if fields.get("THPeligible") == "1" else "Anonymous"].split()[0])
        for fields in usage.mappings_in(pid, start, size)
    )


class Holdings(NamedTuple):
    fds: int
    threads: int
    mappings: int
    memory: int

    @classmethod
    def of(cls, pid: int, guest_bytes: int = 0) -> Self:
        return cls(
            len(usage.open_files(pid)),
            len(usage.thread_names(pid)),
            len(usage.mappings(pid)),
            held_bytes(pid) - guest_bytes,
        )

    def within(self, before: Self) -> bool:
        return (
            self.fds <= before.fds
            and self.threads <= before.threads
            and self.mappings <= before.mappings + SLACK_MAPPINGS
            and self.memory <= before.memory + SLACK_BYTES
        )

    def __str__(self) -> str:
        counts = f"{self.fds} fds, {self.threads} threads, {self.mappings} mappings"
        return f"{counts}, {self.memory / host.MIB:.1f} MiB"


def require_no_growth(name: str, samples: list[Holdings]) -> None:
    """Buffers and threads come and go, but a leak lifts even the lowest of the late samples."""
    window = max(len(samples) // 5, 4)
    before = Holdings(*map(max, zip(*samples[:window], strict=True)))
    after = Holdings(*map(min, zip(*samples[-window:], strict=True)))
    print(f"{name}: early peak {before}; late floor {after}", flush=True)
    require(after.within(before), f"{name} leaks")


def require_nothing_left(vm: SyntheticVM, directory: Path) -> None:
    usage.settle(vm)

    def leftovers() -> list[str]:
        marks = ("userfaultfd", "pidfd", str(directory))
        files = [name for name in usage.open_files(vm.pid) if any(m in name for m in marks)]
        return files + [name for name in usage.thread_names(vm.pid) if name.startswith("halite")]

    with contextlib.suppress(TimeoutError):
        host.wait_for(lambda: not leftovers(), "QEMU to let go", timeout=15)
    require(not leftovers(), f"QEMU still holds {leftovers()}")


def finish_restore(vm: SyntheticVM) -> None:
    """A save would leave memory packed, but a live migration needs all of it."""
    vm.save(Path(os.devnull), via="fd")
    vm.qmp("migrate-set-parameters", downtime_limit=60_000)
    vm.migrate(Path(os.devnull))
    vm.cont()


def send(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


@contextlib.contextmanager
def noting_signals() -> Iterator[None]:
    """A signal ends the soak after its cycle. An exception could strike in mid-clean-up."""

    def note(number: int, _frame: object) -> None:
        _signalled.value = number

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(exit_if_signalled)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                cleanup.callback(signal.signal, number, signal.signal(number, note))
        yield


def exit_if_signalled() -> None:
    if _signalled.value:
        sys.exit(128 + _signalled.value)


class Soak:
    """The cycles of one accelerator. Between cycles, the guest is paused."""

    def __init__(self, accel: str, backing: str, daemon: Halited, directory: Path) -> None:
        self.accel = accel
        self.backing = backing
        self.daemon = daemon
        self.directory = directory
        self.image = directory / "image"
        self.random = random.Random()
        self.tally: Counter[str] = Counter()
        self.source = self.new_vm({}, THRIFTY_MALLOC, FIXED_POOL)

    def new_vm(
        self, options: Options, prefix: Sequence[str] = (), args: Sequence[str] = ()
    ) -> SyntheticVM:
        config = Config(accel=self.accel, memory_mib=MEMORY_MIB, halite=options, prefix=prefix)
        return SyntheticVM(dataclasses.replace(config, backing=self.backing, args=args), WORKLOAD)

    def holdings(self) -> Holdings:
        pid, ram = self.source.pid, usage.ram_address(self.source)
        return Holdings.of(pid, held_bytes(pid, ram, MEMORY_MIB * host.MIB))

    def choose(self, kind: str, choices: tuple[str, ...]) -> str:
        choice = self.random.choice(choices)
        self.tally[f"{kind} {choice}"] += 1
        return choice

    def work(self, vm: SyntheticVM) -> None:
        """A copy mostly does little, so that some of its memory stays packed."""
        is_light = vm is not self.source and self.random.random() < 0.8
        vm.guest.touch(self.random.randrange(1, PAGES // 32 if is_light else PAGES))

    def spoil_a_save(self, vm: SyntheticVM, fault: str) -> None:
        if fault in ("cancel", "reader-leaves"):
            with HeldSave(vm, self.image, self.random.choice((0, 5))) as save:
                save.let_through(self.random.randrange(host.MIB))
                self.work(vm)
                if fault == "cancel":
                    vm.qmp("halite-cancel")
                    vm.wait_save(check=False)
        elif fault == "disk-full":
            with open("/dev/full", "wb") as full:
                vm.qmp("halite-save", uri=vm.qmp.send_fd("full", full.fileno()), trace_ms=0)
            self.work(vm)
        elif fault == "trace-cancelled":
            vm.qmp("halite-trace", trace_ms=3_600_000)
            self.work(vm)
            vm.qmp("halite-cancel")
        else:
            self.spoil_a_migrate(vm)
        require(vm.wait_save(check=False)["status"] == "failed", "a spoilt save did not fail")
        require(vm.status() == "running", "a failed save left the guest stopped")

    def spoil_a_migrate(self, vm: SyntheticVM) -> None:
        vm.stop()
        vm.forget_migration()
        reading, writing = os.pipe()
        with open(reading, "rb") as pipe:
            with open(writing, "wb"):
                vm.qmp("migrate", uri=vm.qmp.send_fd("pipe", writing))
            pipe.read(self.random.randrange(1, host.MIB))
        vm.qmp.wait_event("MIGRATION", status="failed")
        host.wait_for(lambda: vm.status() != "finish-migrate", "migration to let go")
        vm.cont()

    def save(self, how: str) -> str:
        """Returns the digest of the instant."""
        vm = self.source
        vm.guest.run()
        vm.stop()
        digest = vm.digest()
        self.save_paused(vm, how)
        vm.guest.idle()
        vm.guest.check()
        return digest

    def save_paused(self, vm: SyntheticVM, how: str) -> None:
        """Leaves the guest running."""
        trace_ms = self.random.choice((0, 5, 30))
        if how == "migrate":
            vm.migrate(self.image)
            vm.cont()
        elif how == "lazy":
            vm.begin_save(self.image, trace_ms)
            vm.cont()
            vm.wait_save()
        else:
            with HeldSave(vm, self.image, trace_ms) as save:
                vm.cont()
                save.let_through(self.random.randrange(host.MIB))
                self.work(vm)
                save.finish()

    def inject(self, fault: str, daemon: Halited, workers: list[int], delays: list[float]) -> None:
        time.sleep(delays[0])
        if fault == "overwrite":
            self.image.write_bytes(b"not an image")  # Blocks until the restore gives up its lease.
        elif fault == "unlink":
            self.image.unlink()
        elif fault == "daemon-frozen":
            send(daemon.pid, signal.SIGSTOP)
        elif fault == "daemon-restarted":
            daemon.kill()
        for pid in workers if fault.startswith(("worker", "daemon-frozen")) else ():
            send(pid, signal.SIGKILL if fault == "worker-killed" else signal.SIGSTOP)
            if fault == "worker-thawed":
                time.sleep(delays[1])
                send(pid, signal.SIGCONT)

    @contextlib.contextmanager
    def under_fault(self, fault: str, daemon: Halited) -> Iterator[None]:
        """The fault strikes while the body runs. Whatever was frozen thaws afterwards."""
        workers = daemon.workers()
        delays = [self.random.uniform(0, 0.02), self.random.uniform(0, DAEMON_TIMEOUT_MS / 500)]
        try:
            with ThreadPoolExecutor(1) as pool:
                injected = pool.submit(self.inject, fault, daemon, workers, delays)
                yield
                injected.result()
        finally:
            for pid in [daemon.pid, *workers] if "frozen" in fault else ():
                send(pid, signal.SIGCONT)

    def restore_options(self, fault: str, daemon: Halited) -> Options:
        return {
            "daemon": "" if fault == "no-daemon" else daemon.socket,
            "daemon-timeout-ms": DAEMON_TIMEOUT_MS,
            "codec": self.random.choice(CODECS),
            "record-ms": self.random.choice((0, 20)),
            # So small an image would mostly be in before a fault could strike.
            "x-fill": self.random.random() < 0.5,
            "x-huge-fill": self.random.random() < 0.7,
            "unpack": self.random.choice(("auto", "on-demand")),
            "x-io-uring": self.random.random() < 0.8,
        }

    def save_again(self, copy: SyntheticVM, digest: str) -> None:
        copy.save(self.directory / "again")
        with self.new_vm({}) as second:
            second.restore(self.directory / "again", run=False)
            require(second.digest() == digest, "a save during a restore has wrong bytes")

    def save_packed(self, codec: str) -> None:
        """Restores and saves in turn, each time onto the image. A digest would unpack the guest."""
        # All of the source's memory is traced by now, and traced memory does not stay packed.
        with self.new_vm({"codec": codec}).boot() as fresh:
            fresh.save(self.image)
        for _ in range(self.random.randrange(1, 4)):
            options: Options = {
                "daemon": self.daemon.socket,
                "codec": codec,
                "unpack": self.random.choice(("auto", "on-demand", "on-demand")),
                "record-ms": self.random.choice((0, 20)),
            }
            with self.new_vm(options).restore(self.image) as copy:
                self.work(copy)
                if (fault := self.choose("packed save fault", SAVE_FAULTS)) != "none":
                    self.spoil_a_save(copy, fault)
                copy.stop()
                how = self.choose("packed save", SAVES)
                self.save_paused(copy, how)
                self.tally["saves that copied blocks"] += copy.query()["save"]["reused-bytes"] > 0
                copy.guest.check()
                require(copy.quit() == 0, f"QEMU did not exit cleanly: {copy.stderr}")
        with self.new_vm({}).restore(self.image) as last:
            last.guest.check()

    def restore(self, fault: str, digest: str, daemon: Halited) -> None:
        via: Via = "pipe" if fault == "pipe" else "fd"
        with self.new_vm(self.restore_options(fault, daemon)) as copy:
            copy.restore(self.image, via, run=False)
            with self.under_fault(fault, daemon):
                if fault == "save-again":
                    self.save_again(copy, digest)
                if self.random.random() < 0.7:
                    require(copy.digest() == digest, "the restored memory has wrong bytes")
                copy.cont()
                self.work(copy)
                copy.guest.check()
            if fault == "daemon-restarted":
                with Halited(socket=daemon.socket):
                    require(copy.qmp("halite-probe")["daemon"], "the new daemon does not answer")
            finish_restore(copy)
            self.tally["takeovers"] += "took over" in copy.wait_restore().get("reason", "")
            copy.guest.check()
            require_nothing_left(copy, self.directory)
            require(copy.quit() == 0, f"QEMU did not exit cleanly: {copy.stderr}")

    def cycle(self, seed: str) -> None:
        self.random.seed(seed)
        vm = self.source
        vm.qmp.events.clear()
        codec = self.choose("codec", CODECS)
        vm.qmp("object-del", id="halite0")
        vm.qmp(
            "object-add",
            qom_type="halite",
            id="halite0",
            codec=codec,
            daemon=str(self.daemon.socket),
        )
        vm.cont()
        if (fault := self.choose("save fault", SAVE_FAULTS)) != "none":
            self.spoil_a_save(vm, fault)
            vm.guest.check()
        digest = self.save(self.choose("save", SAVES))
        vm.stop()
        require_nothing_left(vm, self.directory)

        fault = self.choose("restore fault", RESTORE_FAULTS)
        with Halited() if fault == "daemon-restarted" else contextlib.nullcontext() as doomed:
            if fault == "packed":
                self.save_packed(codec)
            else:
                self.restore(fault, digest, doomed or self.daemon)
        host.wait_for(lambda: not self.daemon.workers(), "halited's workers to end")

    def run(self, seed: int, cycles: int) -> None:
        qemu, daemon = [], []
        with self.source:
            self.source.boot()
            for number in range(cycles):
                exit_if_signalled()
                try:
                    self.cycle(f"{seed} {self.accel} {number}")
                except Exception as error:
                    exit_if_signalled()  # A terminal signals QEMU too.
                    where = f"cycle {number} of --seed {seed} --accel {self.accel}"
                    where += f" --backing {self.backing}"
                    print(f"{where} failed: {error!r}", file=sys.stderr, flush=True)
                    raise
                qemu.append(self.holdings())
                daemon.append(Holdings.of(self.daemon.pid))
                if number % 25 == 24:
                    print(f"{self.accel}: {number + 1} cycles; {qemu[-1]}", flush=True)
        require_no_growth(f"QEMU under {self.accel}", qemu)
        require_no_growth("Its halited", daemon)


def run(accel: str, backing: str, seed: int, cycles: int) -> Counter[str]:
    with Halited() as daemon, tempfile.TemporaryDirectory(prefix="halite-soak-") as directory:
        soak = Soak(accel, backing, daemon, Path(directory))
        soak.run(seed, cycles)
    return soak.tally


def run_steps(accel: str, seed: int, count: int) -> Counter[str]:
    exit_if_signalled()
    with libvirtd.Libvirtd(host.BUILD / "bin") as virt:
        tally = sequence.run(virt, accel, seed, count, exit_if_signalled)
    print(f"{accel}: {count} steps of seed {seed}", flush=True)
    return tally


def side_by_side(
    workers: int, job: Callable[..., Counter[str]], arguments: Iterable[Sequence[object]]
) -> None:
    """Prints the sum of the jobs' tallies."""
    # Forked, so that they share the handlers and _signalled.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        tally = sum(pool.map(job, *zip(*arguments, strict=True)), Counter[str]())
    print(*(f"{count:5} {name}" for name, count in sorted(tally.items())), sep="\n")


def soak_cycles(options: argparse.Namespace, accels: list[str]) -> None:
    cycles = -(-options.cycles // len(accels))
    # A guest, its copy, and the copy's copy.
    huge_mib = 3 * MEMORY_MIB * len(accels) * ("hugetlb" in options.backing)
    with hugetlb.at_least(huge_mib, options.change_host):
        side_by_side(len(accels), run, ((a, options.backing, options.seed, cycles) for a in accels))
    print(f"{cycles * len(accels)} cycles: no wrong byte, hang or leak", flush=True)


def soak_steps(options: argparse.Namespace, accels: list[str]) -> None:
    """Each domain has the next seed, so that a failure is repeated without those before it."""
    left = range(options.steps, 0, -STEPS_PER_DOMAIN)
    counts = (min(count, STEPS_PER_DOMAIN) for count in left)
    domains = zip(itertools.cycle(accels), itertools.count(options.seed), counts)
    try:
        side_by_side(min(len(os.sched_getaffinity(0)) + 1, 4), run_steps, domains)
    except sequence.SequenceFailed as error:
        sys.exit(str(error))
    print(f"{options.steps} steps: every state that was not discarded restored exactly")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--cycles", type=int, help=f"in all (default: {CYCLES})")
    parser.add_argument("--steps", type=int, help=f"in all (default: {STEPS})")
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    parser.add_argument("--accel", choices=("kvm", "tcg"), help="default: half under each")
    text = "the kind of RAM in the cycles (default: anonymous)"
    parser.add_argument("--backing", choices=BACKINGS, default="anonymous", help=text)
    text = "enlarge the host's hugetlb pool meanwhile, if need be"
    parser.add_argument("--change-host", action="store_true", help=text)
    options = parser.parse_args(argv)
    accels = [options.accel] if options.accel else ["kvm", "tcg"]
    if options.cycles is None and options.steps is None:
        options.cycles, options.steps = CYCLES, STEPS
    if options.cycles is not None and options.cycles < len(accels):
        parser.error("each accelerator needs at least one cycle")
    if options.steps is not None and options.steps < 1:
        parser.error("--steps needs at least 1; to leave them out, give only --cycles")
    if "kvm" in accels and (problem := synthetic.kvm_problem()):
        sys.exit(f"soak: {problem}; use --accel tcg")
    if options.steps and (problem := libvirtd.missing()):
        sys.exit(f"soak: the steps need {problem}; to leave them out, give only --cycles")

    with noting_signals():
        if options.cycles:
            soak_cycles(options, accels)
        if options.steps:
            soak_steps(options, accels)


if __name__ == "__main__":
    main(sys.argv[1:])
