# SPDX-License-Identifier: LGPL-2.1-or-later
"""The Apache guest's way out of a bucket onto a host that has nothing of it."""

import contextlib
import os
import shutil
import signal
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from workloads import host, libvirtd, s3
from workloads.bench import pairs
from workloads.bench.suites.apache import Apache
from workloads.s3_proxy import Proxy

LATENCY_S = 0.02
MIB_PER_S = 1e9 / 8 / host.MIB
_NOISE_MIB = 64
_READS = 30
_DEVICE = "/machine/peripheral/virtio-disk0/virtio-backend"


class Sample(NamedTuple):
    reply_s: float
    all_s: float = 0


class LazyDisks:
    """The folders `small` and `large` each have a checkpoint, the second with `factor` times the
    data on its disk. Both have the same memory but for a moment's running."""

    def __init__(
        self, apache: Apache, bucket: s3.Bucket, proxy: Proxy, factor: int, encrypted: bool
    ) -> None:
        self.apache, self.bucket, self.proxy, self.factor = apache, bucket, proxy, factor
        self.virt, self.domain = apache.virt, apache.domain
        self.empty = self.virt.directory / "empty"
        key = self.virt.directory / "key"
        key.touch(0o600)
        key.write_text(os.urandom(32).hex())
        self._key = [f"--key-file={key}"] * encrypted

    def stored_mib(self, folder: str, part: str = "") -> float:
        sizes = self.bucket.sizes()
        keys = (key for key in sizes if key.startswith(f"{folder}/") and f"/{part}" in key)
        return sum(sizes[key] for key in keys) / host.MIB

    def _push(self, name: str) -> None:
        """With an image that borrows nothing, whatever checkpoints the domain has."""
        self.apache.trace(-1)
        path = self.virt.directory / f"{name}.sav"
        self.domain.halite("checkpoint", path, "--trace-ms=0", "--no-digest", "--wait")
        self.virt.halite("push", *self._key, path, f"s3://{self.bucket.name}/{name}")

    def _grow(self, mib: float) -> None:
        """Adds noise to the disk, beyond its file system."""
        capacity = int(self.domain.virsh("domblkinfo", "vda").split()[1])
        start = self._noise_mib = capacity // host.MIB + 4
        offsets = range(start, start + round(mib), _NOISE_MIB)
        self.domain.virsh("blockresize", "vda", f"{offsets[-1] + _NOISE_MIB}M")
        self.domain.virsh("suspend")
        noise = Path(self.domain.directory / "noise")
        for offset in offsets:
            noise.write_bytes(os.urandom(_NOISE_MIB * host.MIB))
            write = f'qemu-io -d {_DEVICE} "write -s {noise} {offset}M {_NOISE_MIB}M"'
            self.domain.virsh("qemu-monitor-command", "--hmp", write)
        self.domain.virsh("resume")

    def prepare(self) -> None:
        """Takes a domain that runs, and leaves none."""
        self.proxy.latency_s = self.proxy.mib_per_s = 0
        self._push("small")
        self._grow((self.factor - 1) * self.stored_mib("small", "chunks"))
        self._push("large")
        self._stop()
        self.restore("local", 0)
        for folder in ("small", "large"):
            self.restore(folder, 0, to_the_end=True)  # Only then is the read order recorded.
        self.proxy.latency_s, self.proxy.mib_per_s = LATENCY_S, MIB_PER_S

    def _jobs(self) -> list[Path]:
        """For the disk, and for memory."""
        services = self.virt.inside("/run/halite-serve")
        return [*self.empty.glob("fetches/*.disk"), *services.glob("*/*.fetch")]

    def _await_jobs(self) -> None:
        try:
            host.wait_for(lambda: not self._jobs(), "all data", 180, interval=0.05)
        except TimeoutError as error:
            status = ("env", f"HALITE_CATALOGUE={self.empty}", "halite", "status", "--json")
            said = self.virt.run(*status, check=False).stdout
            logs = self.virt.run("sh", "-c", "tail /run/halite-serve/*/log cache/*.log; true")
            raise TimeoutError(f"{self._jobs()} are left:\n{said}{logs.stdout}") from error

    def _stop(self) -> None:
        overlay = self.domain.disk()
        self.domain.virsh("destroy")
        overlay.unlink()  # Or the next restore would keep it as a checkpoint.
        self.virt.run("virsh", "undefine", self.domain.name, check=False)
        shutil.rmtree(self.empty, ignore_errors=True)
        self._await_jobs()  # One that is left would serve the next restore.
        workers = ("nbdkit", "halite-disk", "halite-fetch")
        host.wait_for(lambda: not any(map(self.virt.processes, workers)), "the workers to end")
        shutil.rmtree(self.virt.env["HALITE_CACHE_DIR"], ignore_errors=True)

    def restore(self, way: str, seed: int, to_the_end: bool = False) -> Sample:
        """The way "local" has the small disk already. Memory always comes from the bucket."""
        root = self.virt.directory / "has-disks" if way == "local" else self.empty
        url = f"s3://{self.bucket.name}/{'small' if way == 'local' else way}"
        options = ["--trust-definition", *self._key, *["--disks=pull"] * (way == "local")]
        command = ("env", f"HALITE_CATALOGUE={root}", "halite", "restore", *options, url)
        reply = self.apache.reply_after(seed, *command)
        assert bool(list(root.glob("*/disks/*.raw"))) == (way != "local"), "the disk was pulled"
        if to_the_end:
            self._await_jobs()
        sample = Sample(reply.since_command_s, time.monotonic() - self.apache.began)
        self._stop()
        return sample

    def arrival_s(self, client: str, folder: str, seed: int) -> float:
        """Until all is on this host's disk. rclone neither unpacks it nor runs a guest."""
        if client == "halite":
            return self.restore(folder, seed, to_the_end=True).all_s
        os.sync()
        began = time.monotonic()
        source = f":s3:{self.bucket.name}/{folder}"
        self.virt.run(*s3.rclone_copy(self.virt.env["AWS_ENDPOINT_URL"]), source, self.empty)
        self.virt.run("sync", "--file-system", self.empty)
        took_s = time.monotonic() - began
        shutil.rmtree(self.empty)
        return took_s

    def small_read_ms(self) -> float:
        """Of 4 KiB in a chunk that has to be fetched and does not compress, on an idle link."""
        socket, url = self.virt.directory / "nbd", f"s3://{self.bucket.name}/large"
        reads = [f"--cmd=read {self._noise_mib + 4 * number}M 4k" for number in range(_READS)]
        command = ("halite", "export-disk", *self._key, url, "vda", "--socket", str(socket))
        with self.virt.spawn(*command) as export, contextlib.ExitStack() as undo:
            assert export.stdout
            said = export.stdout.readline()
            undo.callback(os.kill, libvirtd.child_of(export), signal.SIGTERM)
            assert said.startswith("Serving"), said
            began = time.monotonic()
            self.virt.run("qemu-io", "-r", "-fraw", *reads, f"nbd+unix:///?socket={socket}")
            took_s = time.monotonic() - began
        return 1000 * took_s / _READS

    def measure(self, restores: int, copies: int) -> Iterator[str]:
        """Gives each result as soon as it has it."""
        replies = pairs.take(
            ("local", "small", "large"), restores, lambda way, n: self.restore(way, n).reply_s
        )
        rows = [
            [way, self.stored_mib(way, "chunks"), self.stored_mib(way), statistics.mean(times)]
            for way, times in replies.items()
            if way != "local"
        ]
        verdicts = [
            pairs.judge("First reply (s), to local disks", replies["small"], replies["local"], 1.5),
            pairs.judge(
                f"The same with {self.factor} times the data",
                replies["large"],
                replies["small"],
                1.2,
            ),
        ]
        yield pairs.table(["Empty host", "Disk (MiB)", "All (MiB)", "Reply (s)"], rows)
        yield pairs.verdict_table(verdicts)
        arrivals = pairs.take(
            ("halite", "rclone"), copies, lambda client, n: self.arrival_s(client, "large", n)
        )
        yield pairs.verdict_table(
            [pairs.judge("All in (s), to rclone", arrivals["halite"], arrivals["rclone"], 1.25)]
        )
        yield f"A read of 4 KiB that has to be fetched takes {self.small_read_ms():.0f} ms."
