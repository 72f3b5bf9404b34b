# SPDX-License-Identifier: LGPL-2.1-or-later
"""The experiments on saving, and on what a save or restore costs besides time."""

import statistics
import time
from pathlib import Path

from workloads import host, usage
from workloads.bench import memory, pairs
from workloads.bench.restores import note_counters
from workloads.bench.results import Sample
from workloads.bench.rig import Trial
from workloads.bench.store import size_mib
from workloads.clients import Load
from workloads.synthetic import SyntheticVM
from workloads.usage import is_ordinary, wait_ordinary
from workloads.vm import VM

_SPARE_MIB = 2048
_ROUNDS = 6  # of turns that the guests take, when their speeds are compared


def save(trial: Trial, sample: Sample) -> None:
    """The time to save a stopped guest and sync the file."""
    vm, image = trial.resident_vm(), trial.output()
    with trial.limited():
        began, before_s = time.monotonic(), trial.cpu_s()
        trial.save(vm, image)
        sample.metrics["save_s"] = time.monotonic() - began
        sample.metrics["cpu_s"] = trial.cpu_s() - before_s
    sample.metrics["image_mib"] = size_mib(image)
    note_counters(sample, vm)


def first_pause(trial: Trial, sample: Sample) -> None:
    """The pause of a lazy save, for a guest that has booted and touched its memory itself."""
    trial.reserve.free(trial.settings.reserve_mib)
    vm = trial.vm(fresh=True)
    if not isinstance(vm, SyntheticVM):
        raise ValueError("it takes a bare-metal guest; lazy-save gives the pause of others")
    free_mib, needed_mib = memory.host_mib("MemAvailable"), vm.workload.fill_mib + _SPARE_MIB
    if free_mib < needed_mib:
        raise MemoryError(f"it needs {needed_mib} MiB of free memory, and there are {free_mib:.0f}")
    vm.boot().guest.run()
    vm.guest.wait_progress()
    vm.begin_save(vm.directory / "image", trace_ms=None)
    if (info := vm.query()["save"])["mode"] != "lazy":
        raise RuntimeError(f"the save is not lazy: {info.get('reason')}")
    sample.metrics["pause_ms"] = vm.last_pause_s() * 1000
    note_counters(sample, vm)
    # QEMU is killed in mid-save, which without the userfaultfd holder can hang an old kernel.
    daemon = trial.daemon
    assert daemon
    vm.qmp("halite-probe")  # Its answer shows that halited has taken the earlier call.
    host.wait_for(lambda: not daemon.workers(), "the userfaultfd holder to start")


def _warm_load(trial: Trial, vm: VM) -> Load:
    vm.cont()
    load = Load(trial.scenario.client, vm, trial.seed)
    load.measure_rate(trial.settings.rate_s)
    return load


def lazy_save(trial: Trial, sample: Sample) -> None:
    """The pause, and the work lost, when a guest is saved under load."""
    vm, image = trial.resident_vm(), trial.output()
    with trial.limited():
        load = _warm_load(trial, vm)
        rate = load.measure_rate(trial.settings.rate_s)
        began = time.monotonic()
        trial.contender.save(vm, image)
        trial.sync(image)
        sample.metrics["save_s"] = time.monotonic() - began
        wait_ordinary(vm)
        # Pages that were protected or moved cost the guest a fault even after the save.
        load.measure_rate(trial.settings.rate_s / 2)
    ended = load.replies[-1][0]
    began = max(when for when, _ in load.replies if when <= began)
    load.abandon()
    sample.metrics["lost_s"] = ended - began - load.work(began, ended) / rate
    sample.metrics["pause_ms"] = vm.last_pause_s() * 1000
    note_counters(sample, vm)


def _settled_vm(trial: Trial, sample: Sample, history: str) -> VM:
    """A paused guest that has worked, and for which Halite has nothing left to do."""
    if history == "restored":
        image = trial.cold_image()
        trial.resume(vm := trial.vm(image), image, host.TIMEOUT_S)
    elif history == "stock":
        vm = trial.resident_vm()
    else:
        trial.scenario.guest.prepare(vm := trial.vm(fresh=True))
    load = _warm_load(trial, vm)
    if history == "saved":
        trial.contender.save(vm, trial.output())
    load.end()
    wait_ordinary(vm)
    _turn(trial, vm)  # Pages that were protected or moved cost the guest a fault once more.
    note_counters(sample, vm)
    return vm


def _turn(trial: Trial, vm: VM) -> float:
    vm.cont()
    load = Load(trial.scenario.client, vm, trial.seed)
    host.wait_for(load.first_reply, "a reply")
    rate = load.measure_rate(trial.settings.rate_s / 3)
    load.end()
    vm.stop()
    return rate


def _compare_speeds(trial: Trial, sample: Sample, *histories: str) -> None:
    """The guests take short turns, so that the host's drift cancels."""
    vms = {name: _settled_vm(trial, sample, name) for name in histories}
    for name, rates in pairs.take(vms, _ROUNDS, lambda name, _: _turn(trial, vms[name])).items():
        sample.metrics[f"{name}_rate"] = statistics.median(rates)
        sample.metrics[f"{name}_huge_mib"] = memory.guest_mib(vms[name], "AnonHugePages")


def speed(trial: Trial, sample: Sample) -> None:
    """A Debian guest that was never saved would take minutes to warm, for every sample."""
    yardstick = "never_saved" if trial.scenario.guest.workload else "stock"
    _compare_speeds(trial, sample, yardstick, "restored")


def afterwards(trial: Trial, sample: Sample) -> None:
    _compare_speeds(trial, sample, "never_saved", "saved", "restored")


def _restore_memory_mib(trial: Trial, sample: Sample) -> float:
    image = trial.cold_image()
    vm = trial.vm(image).start("-S", "-incoming", "defer")
    assert trial.daemon
    peak, worker_peak = usage.memory_bytes(vm.pid, "Rss") / host.MIB, 0.0
    own_mib = peak - memory.guest_mib(vm, "Rss")

    def look() -> bool:
        nonlocal peak, worker_peak
        if worker := vm.query()["restore"].get("worker-pid"):
            worker_peak = max(worker_peak, memory.status_mib(worker, "VmHWM"))
        peak = max(peak, usage.memory_bytes(vm.pid, "Rss") / host.MIB)
        return is_ordinary(vm)

    with trial.limited():
        trial.contender.load(vm, image, host.TIMEOUT_S)
        vm.cont()
        host.wait_for(look, "the restore to end")
    # The staging area becomes the guest's memory, so only the peak of both shows what is extra.
    needed = own_mib + memory.guest_mib(vm, "Rss")
    note_counters(sample, vm)
    vm.kill()
    sample.metrics["worker_mib"] = worker_peak
    return max(peak - needed, 0) + worker_peak + memory.status_mib(trial.daemon.pid, "VmHWM")


def _save_memory_mib(trial: Trial, sample: Sample) -> float:
    vm = trial.resident_vm()
    with trial.limited():
        load = _warm_load(trial, vm)
        Path(f"/proc/{vm.pid}/clear_refs").write_text("5")  # Resets the peak.
        before = memory.status_mib(vm.pid, "VmRSS")
        trial.contender.save(vm, trial.output())
        wait_ordinary(vm)
    load.abandon()
    note_counters(sample, vm)
    return memory.status_mib(vm.pid, "VmHWM") - before


def extra_memory(trial: Trial, sample: Sample) -> None:
    """The most memory that a restore, and a lazy save under load, take beyond the guest's."""
    sample.metrics["guest_mib"] = trial.scenario.guest.memory_mib
    sample.metrics["allowed_mib"] = 128 + trial.scenario.guest.memory_mib / 200
    sample.metrics["restore_extra_mib"] = _restore_memory_mib(trial, sample)
    sample.metrics["save_extra_mib"] = _save_memory_mib(trial, sample)
