# SPDX-License-Identifier: LGPL-2.1-or-later
"""The Apache guest's way into a bucket and out of it."""

import argparse
import os
import shutil
import time

from workloads import disks, host, libvirtd, s3
from workloads.bench import pairs, suites
from workloads.bench.lazy_disks import LazyDisks
from workloads.bench.suites.apache import Apache, Reply
from workloads.s3_proxy import Proxy

_LATENCY_S = 0.03
_MIB_PER_S = 100
_ALLOWANCE_S = 0.3  # by which a bucket may be slower than the cloud disk


class Buckets:
    def __init__(self, apache: Apache, bucket: s3.Bucket, proxy: Proxy) -> None:
        self.apache, self.bucket, self.proxy = apache, bucket, proxy
        self.virt, self.domain = apache.virt, apache.domain
        self.label = f"{self.domain.name}@warm"
        self.frozen, self.overlay = self.domain.disk(), self.domain.directory / "stock.qcow2"
        self.virt.env |= bucket.environment(proxy.port)

    def prepare(self) -> None:
        """Takes the checkpoint, and puts a stock save of it in the bucket."""
        domain, virt = self.domain, self.virt
        self.apache.trace(-1)
        domain.halite("checkpoint", "--name=warm", "--trace-ms=0", "--wait")
        virt.halite("push", self.label, "objects")
        virt.halite("restore", "--force", "--paused", "--wait", self.label)
        domain.virsh("save", "saved")
        virt.halite("convert", "--to=qemu", "--update-xml", "saved", "stock")
        xml = virt.virsh("save-image-dumpxml", "stock")
        (virt.directory / "stock.xml").write_text(
            xml.replace(str(domain.disk()), str(self.overlay))
        )
        virt.run("zstd", "-q", "--rm", "stock")
        self.bucket.put("stock.zst", (virt.directory / "stock.zst").read_bytes())
        virt.halite("restore", "--force", self.label)  # Later restores need not spare that save.
        self.stop()
        virt.run("mkfifo", "stream")

    def stop(self) -> None:
        """So that the next sample starts with a domain that libvirt does not know."""
        self.domain.virsh("destroy")
        self.virt.run("virsh", "undefine", self.domain.name, check=False)

    def push_s(self, client: str, number: int) -> float:
        """rclone gets the objects ready made, where Halite reads, hashes and compresses."""
        folder = f"{self.bucket.name}/{client}-{number}"
        rclone = [
            *s3.rclone_copy(self.virt.env["AWS_ENDPOINT_URL"]),
            *("--s3-upload-cutoff=8M", "--s3-chunk-size=8M", "--s3-upload-concurrency=8"),
            *("objects", f":s3:{folder}"),
        ]
        halite = ["halite", "push", self.label, f"s3://{folder}"]
        os.sync()
        began = time.monotonic()
        self.virt.run(*(halite if client == "halite" else rclone))
        return time.monotonic() - began

    def from_bucket(self, seed: int) -> Reply:
        shutil.rmtree(self.virt.env["HALITE_CACHE_DIR"], ignore_errors=True)
        catalogue = f"HALITE_CATALOGUE={self.virt.directory}/far"
        url = f"s3://{self.bucket.name}/halite-1"
        command = ("halite", "restore", "--trust-definition", "--disks=pull", url)
        reply = self.apache.reply_after(seed, "env", catalogue, *command)
        if "bucket" not in self.domain.status()["restore"].get("reason", ""):
            raise libvirtd.CommandFailed("the restore was not lazy from the bucket")
        return reply

    def from_stream(self, seed: int) -> Reply:
        self.virt.run("qemu-img", "create", "-fqcow2", "-b", self.frozen, "-Fqcow2", self.overlay)
        url = self.bucket.server.client(port=self.proxy.port).generate_presigned_url(
            "get_object", {"Bucket": self.bucket.name, "Key": "stock.zst"}
        )
        script = 'curl -sf "$0" | zstd -dc >stream & virsh restore --running --xml stock.xml stream'
        return self.apache.reply_after(seed, "sh", "-c", script, url)

    def reply(self, way: str, seed: int) -> Reply:
        if way == "resident":
            self.virt.halite("restore", "--paused", "--wait", self.label)
            reply = self.apache.reply_after(seed, "virsh", "resume", self.domain.name)
        elif way == "disk":
            reply = self.apache.cold_reply("warm", disks.CLOUD, seed)
        else:
            reply = self.from_bucket(seed) if way == "bucket" else self.from_stream(seed)
        self.stop()
        return reply

    def traffic(self, kind: str) -> list[object]:
        """One restore, to its end."""

        def mib() -> float:
            return sum(request.received_bytes for request in self.proxy.requests) / host.MIB

        self.proxy.requests.clear()
        began = time.monotonic()
        reply_s, early_mib = self.from_bucket(0).since_command_s, mib()
        host.wait_for(lambda: self.domain.status()["restore"]["status"] == "completed", "memory")
        row = [kind, len(self.proxy.requests), early_mib, mib(), reply_s, time.monotonic() - began]
        self.stop()
        return row


def _judge_overheads(replies: dict[str, list[Reply]], clock: str) -> list[pairs.Verdict]:
    """Each is less the time that a resident guest takes for the same page."""
    bucket, disk, zstd = (
        [
            getattr(reply, f"since_{clock.lower()}_s") - resident.since_resumed_s
            for reply, resident in zip(replies[way], replies["resident"], strict=True)
        ]
        for way in ("bucket", "disk", "zstd")
    )
    measure, allowed = f"Overhead (s) from {clock} start", [s + _ALLOWANCE_S for s in disk]
    return [
        pairs.judge(f"{measure}, to zstd", bucket, zstd, 0.2),
        pairs.judge(f"{measure}, to the cloud disk's + {_ALLOWANCE_S}", bucket, allowed, 1),
    ]


def add_options(parser: argparse.ArgumentParser) -> None:
    suites.add_count(parser, "--pushes", 3, "by each client")
    suites.add_count(parser, "--restores", 5, "by each way")
    suites.add_count(parser, "--copies", 3, "of the large disk, by each client")
    parser.add_argument("--only", choices=("memory", "disks"), help="one half of the suite")
    parser.add_argument("--server", choices=s3.SERVERS, default="ceph", help="(default: ceph)")
    parser.add_argument("--encrypted", action="store_true", help="with a key; needs --only disks")
    parser.add_argument("--smoke", action="store_true", help="only check that this runs")


def _run_disks(options: argparse.Namespace) -> None:
    with Apache() as apache:
        apache.start(options.smoke)
        with s3.SERVERS[options.server]() as server, Proxy(server.port) as proxy:
            bucket = s3.Bucket(server)
            apache.virt.env |= bucket.environment(proxy.port)
            rig = LazyDisks(apache, bucket, proxy, 2 if options.smoke else 10, options.encrypted)
            rig.prepare()
            for result in rig.measure(options.restores, options.copies):
                print(result, flush=True)


def _run_memory(options: argparse.Namespace) -> None:
    with Apache() as apache:
        apache.start(options.smoke)
        with s3.SERVERS[options.server]() as server, Proxy(server.port) as proxy:
            proxy.latency_s, proxy.mib_per_s = _LATENCY_S, _MIB_PER_S
            rig = Buckets(apache, s3.Bucket(server), proxy)
            rig.prepare()
            pushes = pairs.take(("halite", "rclone"), options.pushes, rig.push_s)
            traffic = [rig.traffic("pulls the disks"), rig.traffic("has the disks")]
            replies = pairs.take(
                ("resident", "bucket", "disk", "zstd"), options.restores, rig.reply
            )
    header = ["The host", "Requests", "MiB by the reply", "MiB", "Reply (s)", "All in (s)"]
    print(pairs.table(header, traffic))
    verdicts = [pairs.judge("Push (s), to rclone", pushes["halite"], pushes["rclone"], 1.25)]
    verdicts += _judge_overheads(replies, "command") + _judge_overheads(replies, "QEMU")
    print(pairs.verdict_table(verdicts))


def run(options: argparse.Namespace) -> None:
    if options.smoke:
        options.pushes = options.restores = options.copies = 1
    if options.encrypted and options.only != "disks":
        raise SystemExit("Only the disks are measured with a key; add --only disks.")
    suites.require(s3.SERVERS[options.server].missing())
    if options.only != "disks":
        _run_memory(options)
    if options.only != "memory":
        _run_disks(options)
