# SPDX-License-Identifier: LGPL-2.1-or-later
"""What a restore takes from a guest at work, and from its host, by the kernel's own accounts."""

import itertools
import os
import re
import statistics
import subprocess
import threading
import time
from pathlib import Path

from workloads import host
from workloads.bench import memory
from workloads.bench.contenders import Halite, Resident
from workloads.bench.restores import note_counters, work_curve
from workloads.bench.results import Curve, Sample
from workloads.bench.rig import Trial
from workloads.clients import Load
from workloads.debian import DebianVM
from workloads.vm import VM

_SPINNER = ("setpriv", "--pdeathsig=KILL", "sh", "-c", "while :; do :; done")
_preparing = threading.Lock()


def _times_s(stat: str) -> tuple[float, float]:
    """User and system time. Under KVM the first includes time in the guest."""
    user, system = map(int, Path(stat).read_text().rpartition(")")[2].split()[11:13])
    return user / os.sysconf("SC_CLK_TCK"), system / os.sysconf("SC_CLK_TCK")


def _others_s(trial: Trial, *pids: int) -> float:
    """A clock of the host's processor time, less that of these processes."""
    return trial.cpu_s() - sum(sum(_times_s(f"/proc/{pid}/stat")) for pid in pids)


def _vcpu_stats(vm: VM) -> list[str]:
    """Through QEMU's own /proc, because it may be in another PID namespace."""
    threads = [cpu["thread-id"] for cpu in vm.qmp("query-cpus-fast")]
    return [f"/proc/{vm.pid}/root/proc/{tid}/task/{tid}/stat" for tid in threads]


def _user_s(stats: list[str]) -> float:
    return statistics.fmean(_times_s(stat)[0] for stat in stats)


def _pgbench_curve(vm: VM, began: float) -> Curve:
    """From the reports that pgbench writes each second, including those from before the save."""
    assert isinstance(vm, DebianVM)
    asked_s = time.monotonic() - began
    said = vm.guest.run("cd /run; date +%s.%N; stat -c %.3Y pgbench.log; cat pgbench.log")
    now, written = map(float, said.split()[:2])
    reports = [(float(t), float(tps)) for t, tps in re.findall(r"progress: (\S+) s, (\S+)", said)]
    steps = itertools.pairwise([(0.0, 0.0), *reports])
    totals = itertools.accumulate((t - before) * tps for (before, _), (t, tps) in steps)
    offset_s = asked_s - (now - written) - reports[-1][0]
    return [(t + offset_s, total) for (t, _), total in zip(reports, totals, strict=True)]


def _load(trial: Trial, vm: VM) -> Load | None:
    return None if trial.scenario.guest.busy else Load(trial.scenario.client, vm, trial.seed)


def lost_time(trial: Trial, sample: Sample) -> None:
    """The vCPUs' user time in the first seconds, and the work that the guest does in them."""
    image = None if isinstance(trial.contender, Resident) else trial.cold_image()
    vm = trial.vm(image) if image else trial.resident_vm()
    with trial.limited():
        if image:
            before_s, others_s = 0.0, _others_s(trial)
            sample.metrics |= trial.resume(vm, image, trial.window_s)
            began = vm.started
        else:
            before_s, others_s = _user_s(_vcpu_stats(vm)), _others_s(trial, vm.pid)
            began = time.monotonic()
            vm.cont()
        ends, stats, load = began + trial.settings.lost_time_s, _vcpu_stats(vm), _load(trial, vm)
        if time.monotonic() > ends:
            sample.capped.append("lost_time_s")
        time.sleep(max(ends - time.monotonic(), 0))
        sample.metrics["user_s"] = _user_s(stats) - before_s
        sample.metrics["others_s"] = _others_s(trial, vm.pid) - others_s
        sample.metrics["memory_mib"] = memory.held_mib(vm.pid)
        note_counters(sample, vm)
        if load:
            first = host.wait_for(load.first_reply, "a reply")
            sample.metrics["first_reply_s"] = first - began
            load.abandon()
    sample.curve = work_curve(load, began, max(ends, first)) if load else _pgbench_curve(vm, began)


def footprint(trial: Trial, sample: Sample) -> None:
    """QEMU's memory after a minute of work. Several of these samples may be under way at once."""
    with _preparing:
        image = trial.cold_image(copy=trial.seed)
        vm = trial.vm(image)
    trial.resume(vm, image, host.TIMEOUT_S)
    load = _load(trial, vm)
    time.sleep(trial.settings.footprint_s)
    sample.metrics["memory_mib"] = memory.held_mib(vm.pid)
    note_counters(sample, vm)
    if load:
        load.abandon()
        sample.metrics["work"] = load.work(0, time.monotonic())


def wake(trial: Trial, sample: Sample) -> None:
    """The processor time to restore a guest, have one reply and save it, with no processor idle."""
    image, output = trial.cold_image(), trial.output()
    vm = trial.vm(image)
    trial.prepare_to_save()
    spinners = []
    for _ in os.sched_getaffinity(0):
        spinner = trial.enter_context(subprocess.Popen(_SPINNER))
        trial.callback(spinner.kill)
        spinners.append(spinner.pid)
    with trial.limited():
        time.sleep(trial.settings.shortest_s)
        began, before_s = time.monotonic(), _others_s(trial, *spinners)
        trial.resume(vm, image, host.TIMEOUT_S)
        next(trial.scenario.client.sessions(vm, trial.seed, threading.Event())[0])
        sample.metrics["until_reply_cpu_s"] = _others_s(trial, *spinners) - before_s
        trial.save(vm, output)
        sample.metrics["cpu_s"] = _others_s(trial, *spinners) - before_s
        sample.metrics["elapsed_s"] = time.monotonic() - began
    sample.metrics["image_mib"] = output.stat().st_size / host.MIB
    if isinstance(trial.contender, Halite):
        host.run(host.HALITE, "verify", output)
