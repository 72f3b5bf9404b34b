# SPDX-License-Identifier: LGPL-2.1-or-later
"""The experiments on saving, and on what a save or restore costs besides time."""

import statistics
import time

from workloads import host, pause
from workloads.bench import memory
from workloads.bench.restores import note_counters
from workloads.bench.results import Sample
from workloads.bench.rig import Trial
from workloads.bench.store import size_mib
from workloads.clients import Load
from workloads.synthetic import SyntheticVM
from workloads.usage import is_ordinary, wait_ordinary
from workloads.vm import VM

_SPARE_MIB = 2048
_ROUNDS = 7  # of turns that the guests take, when their speeds are compared


def save(trial: Trial, sample: Sample) -> None:
    """The time to save a stopped guest and sync the file."""
    vm, image = trial.resident_vm(), trial.output()
    with trial.limited():
        began, before_s = time.monotonic(), trial.cpu_s()
        trial.contender.save(vm, image)
        trial.sync(image)
        sample.metrics["save_s"] = time.monotonic() - began
        sample.metrics["cpu_s"] = trial.cpu_s() - before_s
    sample.metrics["image_mib"] = size_mib(image)
    note_counters(sample, vm)


def first_pause(trial: Trial, sample: Sample) -> None:
    """The pause of a lazy save, for a guest that has booted and touched its memory itself."""
    trial.reserve.free(trial.settings.reserve_mib)
    vm = _new_vm(trial)
    if not isinstance(vm, SyntheticVM):
        raise ValueError("it takes a bare-metal guest; lazy-save gives the pause of others")
    if (free_mib := memory.available_mib()) < (needed_mib := vm.workload.fill_mib + _SPARE_MIB):
        raise MemoryError(f"it needs {needed_mib} MiB of free memory, and there are {free_mib:.0f}")
    sample.metrics["pause_ms"] = pause.first_pause_s(vm) * 1000
    note_counters(sample, vm)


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


def _restored_vm(trial: Trial) -> VM:
    image = trial.cold_image()
    vm = trial.vm(image)
    trial.resume(vm, image, host.TIMEOUT_S)
    return vm


def _new_vm(trial: Trial) -> VM:
    halite = {"daemon": "", **trial.settings.properties}
    return trial.enter_context(trial.scenario.guest.vm(halite=halite))


def _booted_vm(trial: Trial) -> VM:
    trial.scenario.guest.prepare(vm := _new_vm(trial))
    return vm


def _turn(trial: Trial, vm: VM) -> float:
    vm.cont()
    load = Load(trial.scenario.client, vm, trial.seed)
    host.wait_for(load.first_reply, "a reply")
    rate = load.measure_rate(trial.settings.rate_s / 3)
    load.end()
    vm.stop()
    return rate


def afterwards(trial: Trial, sample: Sample) -> None:
    """The speed and huge pages of a guest after a restore, and after a save, under load.

    They take short turns with a guest that was never saved, so that the host's drift cancels.
    """
    vms = {}
    for name in ("never_saved", "saved", "restored"):
        vm = vms[name] = _restored_vm(trial) if name == "restored" else _booted_vm(trial)
        load = _warm_load(trial, vm)
        if name == "saved":
            trial.contender.save(vm, trial.output())
        wait_ordinary(vm)
        load.measure_rate(trial.settings.rate_s / 2)
        load.end()
        vm.stop()
        note_counters(sample, vm)
    rounds = [{name: _turn(trial, vm) for name, vm in vms.items()} for _ in range(_ROUNDS)]
    for name, vm in vms.items():
        sample.metrics[f"{name}_rate"] = statistics.median(rates[name] for rates in rounds)
        usage = memory.usage(vm.pid, memory.guest_ram(vm))
        sample.metrics[f"{name}_huge_mib"] = usage.guest_huge_mib


def _restore_memory_mib(trial: Trial, sample: Sample) -> float:
    image = trial.cold_image()
    vm = trial.vm(image).start("-S", "-incoming", "defer")
    assert trial.daemon
    ram = memory.guest_ram(vm)
    start = memory.usage(vm.pid, ram)
    peak, worker_peak = start.total_mib, 0.0

    def look() -> bool:
        nonlocal peak, worker_peak
        if worker := vm.query()["restore"].get("worker-pid"):
            worker_peak = max(worker_peak, memory.status_mib(worker, "VmHWM"))
        peak = max(peak, memory.usage(vm.pid, ram).total_mib)
        return is_ordinary(vm)

    with trial.limited():
        trial.contender.load(vm, image, host.TIMEOUT_S)
        vm.cont()
        host.wait_for(look, "the restore to end")
    # The staging area becomes the guest's memory, so only the peak of both shows what is extra.
    needed = start.total_mib - start.guest_mib + memory.usage(vm.pid, ram).guest_mib
    note_counters(sample, vm)
    vm.kill()
    sample.metrics["worker_mib"] = worker_peak
    return max(peak - needed, 0) + worker_peak + memory.status_mib(trial.daemon.pid, "VmHWM")


def _save_memory_mib(trial: Trial, sample: Sample) -> float:
    vm = trial.resident_vm()
    with trial.limited():
        load = _warm_load(trial, vm)
        memory.reset_peak(vm.pid)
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
