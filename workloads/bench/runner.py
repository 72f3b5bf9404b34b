# SPDX-License-Identifier: LGPL-2.1-or-later
"""Takes the samples of a plan one by one, saving the results after each."""

import os
import platform
import re
import shlex
import statistics
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from workloads import host
from workloads.bench.contenders import CONTENDERS, EAGER_PEERS, STOCK_PEERS
from workloads.bench.plan import EXPERIMENTS, Job, Plan
from workloads.bench.results import Case, Results, Sample, final_rate
from workloads.bench.rig import Rig, Trial
from workloads.bench.scenarios import SCENARIOS
from workloads.bench.targets import number
from workloads.disks import PROFILES

_HOPELESS = 2  # times the best peer's figure


def _describe_run(plan: Plan) -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return {
        "command": shlex.join(["scripts/bench", *sys.argv[1:]]),
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "host": f"{os.cpu_count()} x {model[1] if model else 'CPU'}, {memory_gib:.0f} GiB",
        "kernel": platform.release(),
        "qemu": host.run(host.HALITE_QEMU, "--version").splitlines()[0],
        "load_average_before": round(os.getloadavg()[0], 2),
        "settings": asdict(plan.settings),
        "accelerators": {g.scenario: SCENARIOS[g.scenario].guest.accel for g in plan.groups},
    }


def _is_hopeless(results: Results, job: Job) -> bool:
    """Whether a stock peer's samples so far show that no target will be judged against it."""
    metrics = EXPERIMENTS[job.experiment].ranked_by
    if job.contender not in STOCK_PEERS or not metrics:
        return False
    case = Case(job.experiment, job.scenario, job.profile)
    if case.profile == "native" and job.contender not in EAGER_PEERS:
        return False  # mmap has a target to itself there.
    if job.experiment == "save" and job.contender.startswith("zstd"):
        return False  # So has zstd.
    rivals = EAGER_PEERS if job.contender in EAGER_PEERS else STOCK_PEERS
    for metric in metrics:
        own, best = results.figure(case, job.contender, metric), results.best(case, rivals, metric)
        if not own or not best or own == best or own.median < _HOPELESS * best.median:
            return False
    return True


def _take_sample(rig: Rig, results: Results, job: Job) -> Sample:
    sample = Sample(**asdict(job))
    scenario, contender = SCENARIOS[job.scenario], CONTENDERS[job.contender]
    rates = [resident.metrics["rate"] for resident in results.residents(job.scenario)]
    try:
        with Trial(rig, scenario, PROFILES[job.profile], contender, job.repeat) as trial:
            trial.resident_rate = statistics.median(rates or [0])
            EXPERIMENTS[job.experiment].measure(trial, sample)
        if job.contender == "resident":
            sample.metrics["rate"] = final_rate(sample.curve)
    except Exception as error:  # One failure should not cost the rest of a long run.
        sample.error = f"{type(error).__name__}: {error}"
    return sample


def _summary(results: Results, sample: Sample) -> str:
    if sample.error:
        return f"FAILED: {sample.error!r}"
    names = dict.fromkeys([*sample.metrics, "lost_s"])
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
            is_peer = job.contender in STOCK_PEERS and "save" not in job.experiment
            rig.store.image(
                SCENARIOS[job.scenario], CONTENDERS[job.contender if is_peer else "raw"]
            )


def run(plan: Plan, store: Path, remake: bool, output: Path) -> Results:
    results = Results(_describe_run(plan))
    jobs = list(plan.jobs())
    began = time.monotonic()
    with Rig(store, plan.settings) as rig:
        if remake:
            rig.store.forget_halite_images()
        for index, job in enumerate(jobs):
            if index and job.scenario != jobs[index - 1].scenario:
                rig.clear_copies()
            if _is_hopeless(results, job):
                continue
            results.samples.append(sample := _take_sample(rig, results, job))
            results.run["images_from_an_older_build"] = sorted(rig.store.stale)
            results.run["elapsed_s"] = elapsed = round(time.monotonic() - began)
            results.write(output)
            print(
                f"[{index + 1}/{len(jobs)} {elapsed} s]",
                *sample.case,
                f"{job.contender}: {_summary(results, sample)}",
                file=sys.stderr,
            )
    return results
