# SPDX-License-Identifier: LGPL-2.1-or-later
"""The experiments that time a restore. Each fills in one sample."""

import contextlib
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workloads import host
from workloads.bench import memory
from workloads.bench.contenders import HALITE, Boot, Halite, Mmap, Resident
from workloads.bench.results import Curve, Sample
from workloads.bench.rig import Trial
from workloads.bench.store import size_mib
from workloads.clients import Load
from workloads.usage import is_ordinary, wait_ordinary
from workloads.vm import VM

_POLL_S = 0.1
_CURVE_STEP_S = 0.02
_RESIDENT_SPANS = 3.5  # so that it does about as much work as any other
_RECOVERED = 0.85  # of the resident guest's rate
_STARTS = ("running_s", "running_from_incoming_s")


def note_counters(sample: Sample, vm: VM) -> None:
    if vm.config.halite is not None:
        sample.halite.append(vm.query())


def _has_recovered(trial: Trial, vm: VM, load: Load) -> bool:
    """Whether watching for longer would show no more work lost."""
    now, first = time.monotonic(), load.first_reply()
    contender, span = trial.contender, trial.settings.shortest_s
    spans = _RESIDENT_SPANS if isinstance(contender, Resident) else 1
    if not first or now < first + span * spans:
        return False
    if isinstance(contender, Halite) and contender.fills:
        if is_ordinary(vm):
            return True
        if now < first + trial.settings.lost_time_s:
            return False
    # These take minutes to finish on a busy host, or never do. Stopping while they are still a
    # little slow errs in their favour.
    is_lazy = isinstance(contender, Halite | Mmap)
    return not is_lazy or load.work(now - span, now) / span >= _RECOVERED * trial.resident_rate


def work_curve(load: Load, began: float, ended: float) -> Curve:
    replies = sorted((when - began, work) for when, work in load.replies if when <= ended)
    totals = itertools.accumulate(work for _, work in replies)
    # The last reply of each step stands for the others.
    steps = {t // _CURVE_STEP_S: (t, total) for (t, _), total in zip(replies, totals, strict=True)}
    return [(0, 0), *((round(t, 4), total) for t, total in steps.values())]


def _watch(trial: Trial, sample: Sample, vm: VM, began: float) -> None:
    load = Load(trial.scenario.client, vm, trial.seed)
    ends, over = began + trial.window_s, False
    while not over and time.monotonic() < ends:
        time.sleep(_POLL_S)
        over = bool(load.first_reply()) if sample.brief else _has_recovered(trial, vm, load)
    if not sample.brief:
        sample.curve = work_curve(load, began, ends)
        if not over:
            sample.curve.append((trial.window_s, sample.curve[-1][1]))
    load.abandon()
    if (first := load.first_reply()) and first < ends:
        sample.metrics["first_reply_s"] = first - began
    if not over:
        sample.capped.append("lost_s")
    note_counters(sample, vm)


def image_size(trial: Trial, sample: Sample) -> None:
    sample.metrics["image_mib"] = size_mib(trial.store.image(trial.scenario, trial.contender))


def _set_going(trial: Trial, sample: Sample, vm: VM, image: Path) -> None:
    if isinstance(trial.contender, Boot):
        vm.boot(trial.window_s)
    else:
        sample.metrics["image_mib"] = size_mib(image)
        sample.metrics |= trial.resume(vm, image, trial.window_s)


def restore(trial: Trial, sample: Sample) -> None:
    """The time to the first reply, and the work done from then on."""
    window_s = trial.window_s
    if isinstance(trial.contender, Resident):
        vm = trial.resident_vm()
        with trial.limited():
            began = time.monotonic()
            vm.cont()
            _watch(trial, sample, vm, began)
        if sample.capped:
            raise TimeoutError("even the resident guest did not get going within the window")
        return
    image = trial.cold_image()
    boots = isinstance(trial.contender, Boot)
    vm = trial.vm(fresh=True) if boots else trial.vm(image)
    with trial.limited():
        try:
            _set_going(trial, sample, vm, image)
        except TimeoutError:
            sample.curve = [(0, 0), (window_s, 0)]
            sample.capped.append("lost_s")
            sample.cap(window_s, *_STARTS)
        else:
            _watch(trial, sample, vm, vm.started)
    sample.cap(window_s, "first_reply_s")


def start(trial: Trial, sample: Sample) -> None:
    """The time until the guest runs, and no more."""
    image = trial.cold_image()
    vm = trial.vm(image)
    with trial.limited(), contextlib.suppress(TimeoutError):
        _set_going(trial, sample, vm, image)
        note_counters(sample, vm)
    sample.cap(trial.window_s, *_STARTS)


def fill(trial: Trial, sample: Sample) -> None:
    """With the guest idle: the time until all memory is in, and the processor time until it is
    in huge pages too."""
    image = trial.cold_image()
    vm = trial.vm(image)
    with trial.limited():
        before_s = trial.cpu_s()
        with contextlib.suppress(TimeoutError):
            trial.resume(vm, image, trial.window_s)
            ends = vm.started + trial.window_s
            if vm.config.halite is not None and vm.query()["restore"]["status"] != "completed":
                # Polling would add to the processor time.
                vm.qmp.wait_event("HALITE_RESTORE", ends - time.monotonic(), status="completed")
            sample.metrics["all_in_s"] = time.monotonic() - vm.started
            wait_ordinary(vm, ends - time.monotonic())
            sample.metrics["settled_s"] = time.monotonic() - vm.started
            sample.metrics["cpu_s"] = trial.cpu_s() - before_s
            sample.metrics["huge_mib"] = memory.guest_mib(vm, "AnonHugePages")
        sample.cap(trial.cpu_s() - before_s, "cpu_s")
        if vm.config.halite is not None and "all_in_s" not in sample.metrics:
            is_ordinary(vm)  # A failure is not a timeout.
        note_counters(sample, vm)
    sample.cap(trial.window_s, "all_in_s")


def herd(trial: Trial, sample: Sample) -> None:
    """Several guests at once, each from a copy of its own, and each asked for one reply."""
    timeout = 2 * trial.settings.window_s
    images = [trial.cold_image(copy) for copy in range(trial.settings.guests)]
    vms = [trial.vm(image) for image in images]
    running = []

    def first_reply(index: int) -> float | None:
        try:
            trial.resume(vms[index], images[index], timeout)
            running.append(vms[index])
            load = Load(trial.scenario.client, vms[index], trial.seed * 100 + index)
            left = began + timeout - time.monotonic()
            reply = host.wait_for(load.first_reply, "a reply", left, interval=0.02)
        except TimeoutError:
            return None
        load.abandon()
        return reply - began

    with trial.limited(), ThreadPoolExecutor(len(vms)) as pool:
        began = time.monotonic()
        replies = [reply for reply in pool.map(first_reply, range(len(vms))) if reply]
    if replies:
        sample.metrics["quickest_reply_s"] = min(replies)
    if len(replies) == len(vms):
        sample.metrics["slowest_reply_s"] = max(replies)
    sample.cap(timeout, "quickest_reply_s", "slowest_reply_s")
    for vm in running:
        note_counters(sample, vm)


def record_trace(trial: Trial, image: Path, record_ms: int) -> Path:
    """What a restored guest accesses under this trial's load. It is recorded once for each seed."""
    trace = trial.scratch / f"{trial.scenario.name}-{trial.seed}.trace"
    if not trace.exists():
        vm = trial.vm(properties={"trace-file": trace, "record-ms": record_ms})
        load = Load(trial.scenario.client, vm.restore(image), trial.seed)
        host.wait_for(trace.exists, "the restore's trace", interval=_POLL_S)
        load.abandon()
    return trace


def blocks(trial: Trial, sample: Sample) -> None:
    """The blocks of a layout that a real restore's accesses need. All layouts share the trace."""
    traced = trial.store.image(trial.scenario, HALITE)
    trace = record_trace(trial, traced, round(trial.settings.rate_s * 4000))
    image = trial.store.image(trial.scenario, trial.contender)
    facts = json.loads(host.run(host.HALITE, "inspect", "--json", "--trace", trace, image))
    (cost,) = facts["trace_costs"]
    # What each block was read for is not prefetched, as in the paper.
    demanded = cost["block_count"] * facts["memory_block_bytes"]
    used, prefetched = cost["used_bytes"] - demanded, cost["memory_bytes"] - demanded
    sample.metrics["blocks_read"] = cost["block_count"]
    sample.metrics["prefetched_used_percent"] = 100 * max(used, 0) / prefetched
