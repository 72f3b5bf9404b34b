# SPDX-License-Identifier: LGPL-2.1-or-later
"""Measures the Apache guest's way into a bucket and out of it. docs/benchmarking.md has more."""

import argparse
import contextlib
import os
import random
import shutil
import signal
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from workloads import clients, debian, disks, host, libvirtd, s3
from workloads.bench import interval
from workloads.convert_bench import row, table
from workloads.domains import DebianDomain
from workloads.history_bench import MACHINE, PORT, Pairs, join_network, judge, qemu_began_s, serving
from workloads.s3_proxy import Proxy

LATENCY_S = 0.03
MIB_PER_S = 100
HOSTS = 1000


@dataclass
class Rig:
    domain: DebianDomain
    bucket: s3.Bucket
    proxy: Proxy
    disk: disks.SlowDisk

    @property
    def virt(self) -> libvirtd.Libvirtd:
        return self.domain.libvirtd

    @property
    def label(self) -> str:
        return f"{self.domain.name}@warm"

    def url(self, folder: str) -> str:
        return f"s3://{self.bucket.name}/{folder}"

    def stop(self) -> None:
        """So that the next sample starts with a domain that libvirt does not know."""
        self.domain.virsh("destroy")
        self.virt.run("virsh", "undefine", self.domain.name, check=False)


class Reply(NamedTuple):
    since_command_s: float
    since_qemu_s: float
    since_event_s: float


def now_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def replied_after(rig: Rig, seed: int, *argv: str) -> Reply:
    """Runs a command, and asks for a page as soon as libvirt says that the guest runs."""
    virt, script = rig.virt, "echo ready; event --event lifecycle --loop --timeout 120"
    with virt.spawn("stdbuf", "-oL", "virsh", script) as events, contextlib.ExitStack() as stack:
        stack.callback(os.kill, libvirtd.child_of(events), signal.SIGKILL)
        assert events.stdout and events.stdout.readline()
        time.sleep(0.2)  # virsh does not say when it has subscribed.
        began = now_s()
        with virt.spawn(*argv) as command:
            has_resumed = any("Resumed" in line for line in events.stdout)
            resumed = now_s()
            if has_resumed:
                next(clients.pages(PORT, random.Random(seed)))
            replied = now_s()
            said = command.communicate()[0]
    if command.returncode or not has_resumed:
        raise libvirtd.CommandFailed(f"{argv}: {said}")
    return Reply(replied - began, replied - qemu_began_s(rig.domain), replied - resumed)


def prepare(rig: Rig, is_warm: bool) -> Path:
    """Takes the checkpoint, and puts a stock save of it in the bucket. Returns its frozen disk."""
    domain, virt = rig.domain, rig.virt
    if is_warm:
        domain.guest.warm_up()
    with serving(-1):
        domain.halite("trace", "--wait")
    domain.guest.run("sync")
    frozen = domain.disk()
    domain.halite("checkpoint", "--name=warm", "--trace-ms=0", "--wait")
    virt.halite("restore", "--force", "--paused", "--wait", rig.label)
    domain.virsh("save", "saved")
    virt.halite("convert", "--to=qemu", "--update-xml", "saved", "stock")
    xml = virt.virsh("save-image-dumpxml", "stock")
    (virt.directory / "stock.xml").write_text(xml.replace(str(domain.disk()), str(overlay(rig))))
    virt.run("zstd", "-q", "--rm", "stock")
    rig.bucket.put("stock.zst", (virt.directory / "stock.zst").read_bytes())
    virt.virsh("undefine", domain.name)
    virt.run("mkfifo", "stream")
    return frozen


def overlay(rig: Rig) -> Path:
    return rig.domain.directory / "stock.qcow2"


def measure_pushes(rig: Rig, rounds: int) -> Pairs:
    """rclone gets the objects ready made, where Halite reads, hashes and compresses."""
    virt, pairs = rig.virt, []
    virt.halite("push", rig.label, "objects")
    mib = sum(path.stat().st_size for path in virt.directory.glob("objects/*/*/*")) / host.MIB
    settings = {"PROVIDER": "Other", "ENDPOINT": virt.env["AWS_ENDPOINT_URL"], "REGION": s3.REGION}
    settings |= {"ACCESS_KEY_ID": s3.KEY_ID, "SECRET_ACCESS_KEY": s3.SECRET}
    rclone = [
        *("env", "-u", "AWS_CA_BUNDLE", *(f"RCLONE_S3_{k}={v}" for k, v in settings.items())),
        *"rclone copy --transfers=8 --no-check-dest --s3-no-check-bucket --s3-no-head".split(),
        *("--s3-upload-cutoff=8M", "--s3-chunk-size=8M", "--s3-upload-concurrency=8", "objects"),
    ]
    for number in range(rounds):
        commands = {
            "halite": ["halite", "push", rig.label, rig.url(f"halite-{number}")],
            "rclone": [*rclone, f":s3:{rig.bucket.name}/rclone-{number}"],
        }
        seconds = {}
        for name in list(commands)[:: -1 if number % 2 else 1]:
            os.sync()
            began = time.monotonic()
            virt.run(*commands[name])
            seconds[name] = time.monotonic() - began
        pairs.append((seconds["halite"], seconds["rclone"]))
    print(f"A push is {mib:.0f} MiB.", flush=True)
    return pairs


def from_bucket(rig: Rig, seed: int) -> Reply:
    shutil.rmtree(rig.virt.env["HALITE_CACHE_DIR"], ignore_errors=True)
    catalogue = f"HALITE_CATALOGUE={rig.virt.directory}/far"
    command = ("halite", "restore", "--trust-definition", rig.url("halite-0"))
    reply = replied_after(rig, seed, "env", catalogue, *command)
    if "bucket" not in rig.domain.status()["restore"].get("reason", ""):
        raise libvirtd.CommandFailed("the restore was not lazy from the bucket")
    return reply


def from_disk(rig: Rig, seed: int) -> Reply:
    disks.evict(*rig.disk.directory.glob("catalogue/*/memory/*"))
    rig.disk.limit(disks.CLOUD)
    reply = replied_after(rig, seed, "halite", "restore", rig.label)
    rig.disk.limit(disks.NATIVE)
    return reply


def from_stream(rig: Rig, frozen: Path, seed: int) -> Reply:
    rig.virt.run("qemu-img", "create", "-f", "qcow2", "-b", frozen, "-F", "qcow2", overlay(rig))
    url = rig.bucket.server.client(port=rig.proxy.port).generate_presigned_url(
        "get_object", {"Bucket": rig.bucket.name, "Key": "stock.zst"}
    )
    script = 'curl -sf "$0" | zstd -dc >stream & virsh restore --running --xml stock.xml stream'
    return replied_after(rig, seed, "sh", "-c", script, url)


def resident(rig: Rig, seed: int) -> float:
    rig.virt.halite("restore", "--paused", "--wait", rig.label)
    return replied_after(rig, seed, "virsh", "resume", rig.domain.name).since_event_s


def measure_replies(rig: Rig, frozen: Path, rounds: int) -> dict[str, list[Reply]]:
    """Each is less the time that a resident guest takes for the same page."""
    ways: dict[str, Callable[[int], Reply]] = {
        "bucket": lambda seed: from_bucket(rig, seed),
        "disk": lambda seed: from_disk(rig, seed),
        "zstd": lambda seed: from_stream(rig, frozen, seed),
    }
    overheads: dict[str, list[Reply]] = {name: [] for name in ways}
    for seed in range(rounds):
        resident_s = resident(rig, seed)
        rig.stop()
        for name in list(ways)[:: -1 if seed % 2 else 1]:
            os.sync()
            overheads[name].append(Reply(*(seconds - resident_s for seconds in ways[name](seed))))
            rig.stop()
    return overheads


def measure_traffic(rig: Rig, what: str) -> None:
    """One restore to its end, and what a fleet would make of that."""
    rig.proxy.requests.clear()
    began = time.monotonic()
    reply_s = from_bucket(rig, 0).since_command_s
    early = sum(request.received_bytes for request in rig.proxy.requests) / host.MIB
    host.wait_for(lambda: rig.domain.status()["restore"]["status"] == "completed", "all memory")
    all_s = time.monotonic() - began
    count, mib = (
        len(rig.proxy.requests),
        sum(r.received_bytes for r in rig.proxy.requests) / host.MIB,
    )
    rig.stop()
    fleet = (f"{count * HOSTS:,}", f"{mib * HOSTS / 1024:.0f}", f"{mib * HOSTS / 10240:.1f}")
    row(what, count, f"{early:.0f}", f"{mib:.0f}", f"{reply_s:.2f}", f"{all_s:.1f}", *fleet)


def judge_overheads(what: str, bucket: list[float], disk: list[float], zstd: list[float]) -> None:
    judge(f"{what}, against zstd", list(zip(bucket, zstd, strict=True)), 0.2)
    low, high = interval.of_excess(list(zip(bucket, disk, strict=True)), 1)
    verdict = "met" if high < 0.3 else "missed" if low > 0.3 else "undecided"
    ours, theirs = statistics.mean(bucket), statistics.mean(disk)
    gap = (f"{ours - theirs:+.2f} s", f"{low:+.2f} to {high:+.2f}", "+0.3 s", verdict)
    row(f"{what}, against the cloud disk", f"{ours:.2f}", f"{theirs:.2f}", *gap)


def report(pushes: Pairs, overheads: dict[str, list[Reply]]) -> None:
    ways = [overheads[name] for name in ("bucket", "disk", "zstd")]
    table("Seconds", "Mean", "Against", "Ratio", "95% interval", "Target", "Verdict")
    judge("Push, against rclone", pushes, 1.25)
    judge_overheads("Overhead from the command", *([r.since_command_s for r in w] for w in ways))
    judge_overheads("Overhead from QEMU's start", *([r.since_qemu_s for r in w] for w in ways))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-s3", description=__doc__)
    parser.add_argument("--pushes", type=int, default=3, help="by each client (default 3)")
    parser.add_argument("--restores", type=int, default=5, help="by each way (default 5)")
    parser.add_argument("--server", choices=s3.SERVERS, default="ceph", help="(default ceph)")
    parser.add_argument("--smoke", action="store_true", help="only check that this runs")
    options = parser.parse_args()
    if options.smoke:
        options.pushes = options.restores = 1
    if min(options.pushes, options.restores) < 1:
        parser.error("--pushes and --restores are at least 1")
    if lack := libvirtd.missing() or disks.missing() or s3.SERVERS[options.server].missing():
        sys.exit(f"bench-s3: this needs {lack}")
    host.unwind_on_signals()
    accel, processors = debian.best_accel(), len(os.sched_getaffinity(0))
    print(f"Debian guest under {accel}; {options.server}; {processors} processors", flush=True)
    with (
        disks.slow_disk(disks.NATIVE, 8 << 10) as disk,
        libvirtd.Libvirtd(host.BUILD / "bin", prefix=disk.prefix) as virt,
    ):
        join_network(virt)
        with s3.SERVERS[options.server]() as server, Proxy(server.port) as proxy:
            proxy.latency_s, proxy.mib_per_s = LATENCY_S, MIB_PER_S
            rig = Rig(DebianDomain(virt), s3.Bucket(server), proxy, disk)
            disk.directory.chmod(0o755)
            virt.env |= rig.bucket.environment(proxy.port)
            virt.env["HALITE_CATALOGUE"] = str(disk.directory / "catalogue")
            rig.domain.define(accel, memory_mib=512 if options.smoke else 2048, extra=MACHINE)
            rig.domain.enable().start()
            frozen = prepare(rig, not options.smoke)
            pushes = measure_pushes(rig, options.pushes)
            one = ("Requests", "MiB by the reply", "MiB", "Reply (s)", "All in (s)")
            table("Host", *one, f"Requests of {HOSTS}", "Their GiB", "Seconds at 10 GiB/s")
            measure_traffic(rig, "empty")
            measure_traffic(rig, "has the disks")
            report(pushes, measure_replies(rig, frozen, options.restores))


if __name__ == "__main__":
    main()
