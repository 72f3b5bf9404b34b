# SPDX-License-Identifier: LGPL-2.1-or-later
"""Takes a plan's samples, saving the results after each."""

import itertools
import os
import platform
import re
import shlex
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from workloads import host
from workloads.bench import schedule
from workloads.bench.contenders import CONTENDERS, STOCK_PEERS
from workloads.bench.pairs import number
from workloads.bench.plan import EXPERIMENTS, Job, Plan
from workloads.bench.results import DERIVED, Results, Sample, final_rate
from workloads.bench.rig import Rig, Trial
from workloads.bench.scenarios import SCENARIOS, CycledGuest
from workloads.disks import PROFILES


def describe(plan: Plan) -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return {
        "command": shlex.join(["scripts/bench", *sys.argv[1:]]),
        "suite": plan.suite,
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "host": f"{os.cpu_count()} x {model[1] if model else 'CPU'}, {memory_gib:.0f} GiB",
        "kernel": platform.release(),
        "qemu": host.run(host.HALITE_QEMU, "--version").splitlines()[0],
        "load_average_before": round(os.getloadavg()[0], 2),
        "settings": asdict(plan.settings),
        "accelerators": {g.scenario: SCENARIOS[g.scenario].guest.accel for g in plan.groups},
    }


def _take_sample(rig: Rig, results: Results, job: Job) -> Sample:
    sample = Sample(**job._asdict())
    scenario, contender = SCENARIOS[job.scenario], CONTENDERS[job.contender]
    rates = [
        resident.metrics["rate"] for resident in results.residents(job.scenario) if resident.curve
    ]
    try:
        with Trial(rig, scenario, PROFILES[job.profile], contender, job.repeat) as trial:
            trial.resident_rate = statistics.median(rates or [0])
            EXPERIMENTS[job.experiment].measure(trial, sample)
        if job.contender == "resident" and sample.curve:
            sample.metrics["rate"] = final_rate(sample.curve)
    except Exception as error:  # One failure should not cost the rest of a long run.
        sample.error = f"{type(error).__name__}: {error}"
    return sample


def _take_samples(rig: Rig, results: Results, jobs: list[Job]) -> list[Sample]:
    if len(jobs) == 1:  # In this thread, which a signal can interrupt.
        return [_take_sample(rig, results, jobs[0])]
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: _take_sample(rig, results, job), jobs))


def _summary(results: Results, sample: Sample) -> str:
    if sample.error:
        return f"FAILED: {sample.error!r}"
    names = dict.fromkeys([*sample.metrics, *DERIVED])
    values = ((name, results.value(sample, name)) for name in names)
    return " ".join(
        f"{name}{'>' if name in sample.capped else '='}{number(value)}"
        for name, value in values
        if value is not None
    )


def prepare(plan: Plan, store: Path) -> None:
    """Make what needs no idle machine. Halite's images do, because their traces are timed."""
    with Rig(store, plan.settings) as rig:
        for job in plan.jobs():
            scenario = SCENARIOS[job.scenario]
            if job.experiment != "pause" and not isinstance(scenario.guest, CycledGuest):
                is_peer = job.contender in STOCK_PEERS and "save" not in job.experiment
                rig.store.image(scenario, CONTENDERS[job.contender if is_peer else "raw"])


def run(plan: Plan, rig: Rig, results: Results, output: Path, budget_s: float) -> None:
    """The plan's samples, and then more for what they leave undecided, while there is time."""
    began = time.monotonic()
    further = itertools.takewhile(
        lambda _: time.monotonic() - began < plan.repeat_until_s,
        ([job] for job in schedule.further_jobs(results, plan)),
    )
    planned = len(list(plan.jobs()))
    for jobs in itertools.chain(plan.batches(), further):
        if time.monotonic() - began >= budget_s:
            results.run["stopped"] = "its time was up"
            return
        rig.trim_copies()
        for sample in _take_samples(rig, results, jobs):
            results.samples.append(sample)
            results.run["elapsed_s"] = elapsed = round(time.monotonic() - began)
            print(
                f"[{len(results.samples)}/{planned} {elapsed} s]",
                *sample.case,
                f"{sample.contender} #{sample.repeat}: {_summary(results, sample)}",
                file=sys.stderr,
            )
        results.run["images_from_an_older_build"] = sorted(rig.store.stale)
        results.write(output)
