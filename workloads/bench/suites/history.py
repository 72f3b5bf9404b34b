# SPDX-License-Identifier: LGPL-2.1-or-later
"""What incremental checkpoints of the Apache guest cost, and how fast a late one restores."""

import argparse
import json
import os
import time
from typing import Any, NamedTuple

from workloads import disks, host, usage
from workloads.bench import pairs, suites
from workloads.bench.suites.apache import Apache

_SHORT_TRACE_MS = 300  # of the checkpoints on the way to the last, to save time


class Cost(NamedTuple):
    mib: float
    cpu_s: float


def _entries(apache: Apache) -> Any:
    return json.loads(apache.domain.halite("list", "--json"))["domains"][0]["checkpoints"]


def _checkpoint(apache: Apache, *options: str) -> Cost:
    os.sync()
    before_s = usage.host_cpu_s()
    apache.domain.halite("checkpoint", "--wait", *options)
    cpu_s = usage.host_cpu_s() - before_s
    return Cost(_entries(apache)[-1]["size_bytes"] / host.MIB, cpu_s)


def _round(apache: Apache, seed: int, load_s: int) -> dict[str, Cost]:
    if names := [f"{apache.domain.name}@{entry['name']}" for entry in _entries(apache)]:
        apache.virt.halite("delete", *names)
    apache.trace(seed)
    # Reading all of the disk would make the others look cheap. The next one does it, untimed.
    costs = {"first": _checkpoint(apache, "--no-digest"), "idle": _checkpoint(apache)}
    with apache.serving(seed):
        time.sleep(load_s)
    costs["loaded"] = _checkpoint(apache)
    apache.domain.virsh("suspend")
    _checkpoint(apache)
    costs["paused"] = _checkpoint(apache)
    apache.domain.virsh("resume")
    return costs


def _deepen(apache: Apache, depth: int) -> None:
    """Leaves the checkpoint `deep`, and the same instant as the self-contained `flat`."""
    with apache.serving(-1):
        for _ in range(depth - 1 - len(_entries(apache))):
            apache.domain.halite("checkpoint", f"--trace-ms={_SHORT_TRACE_MS}")
        apache.domain.halite("checkpoint", "--name=deep")
    apache.domain.virsh("destroy")
    deep = _entries(apache)[-1]["file"]
    ancestors = json.loads(apache.virt.halite("inspect", "--json", deep))["ancestors"]
    print(f"Checkpoint {len(_entries(apache))} borrows from {len(ancestors)} others.\n")
    apache.virt.halite("convert", deep, "flat.sav")
    apache.virt.halite("adopt", "--name=flat", "flat.sav")


def add_options(parser: argparse.ArgumentParser) -> None:
    suites.add_count(parser, "--rounds", 3, "of a first checkpoint and later ones")
    suites.add_count(parser, "--minute-s", 60, "seconds of load before the later one")
    suites.add_count(parser, "--depth", 50, "which checkpoint is restored")
    suites.add_count(parser, "--restores", 5, "of it, and of its flat copy")
    parser.add_argument("--profile", choices=disks.PROFILES, default="cloud", help="their disk")
    parser.add_argument("--smoke", action="store_true", help="only check that this runs")


def run(options: argparse.Namespace) -> None:
    if options.smoke:
        options.rounds = options.minute_s = options.restores = options.depth = 1

    def reply_s(name: str, seed: int) -> float:
        reply = apache.cold_reply(name, disks.PROFILES[options.profile], 1000 + seed)
        apache.domain.virsh("destroy")
        return reply.since_qemu_s

    def to_first(what: str, name: str, field: str, most: float) -> pairs.Verdict:
        ours, firsts = ([getattr(costs[n], field) for costs in rounds] for n in (name, "first"))
        return pairs.judge(f"{what}, to the first", ours, firsts, most)

    with Apache() as apache:
        apache.start(options.smoke)
        rounds = [_round(apache, seed, options.minute_s) for seed in range(options.rounds)]
        _deepen(apache, options.depth)
        replies = pairs.take(("deep", "flat"), options.restores, reply_s)
    measure = f"First reply from {options.profile} (s), to a self-contained copy"
    verdicts = [
        to_first("Space (MiB), paused and unchanged", "paused", "mib", 0.02),
        to_first("Space (MiB), idle and seconds later", "idle", "mib", 0.02),
        to_first(f"Space (MiB) after {options.minute_s} s of load", "loaded", "mib", 0.15),
        to_first("Processor time (s) of that one", "loaded", "cpu_s", 0.5),
        pairs.judge(measure, replies["deep"], replies["flat"], 1.2),
    ]
    print(pairs.verdict_table(verdicts))
