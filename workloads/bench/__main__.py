# SPDX-License-Identifier: LGPL-2.1-or-later
"""The command line of scripts/bench."""

import argparse
import importlib
import math
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from workloads import debian, disks, host, hugetlb, libvirtd
from workloads.bench import plan as plans
from workloads.bench import report, runner, suites
from workloads.bench.contenders import CONTENDERS
from workloads.bench.results import Results
from workloads.bench.rig import Rig
from workloads.bench.scenarios import SCENARIOS
from workloads.bench.suites import positive

_INTERRUPTED = "it was interrupted"
_SUITES = {
    "targets": "the default: the main targets, through libvirt, in under 30 minutes",
    "paper": "every stock method and the paper's layouts, until all is decided: hours",
    "clones": "many guests from one image",
    "convert": "halite convert: speed, size and repacking",
    "history": "incremental checkpoints",
    "scale": "how commands grow with the number of checkpoints and a disk's size",
    "buckets": "pushing to S3, and restoring from it",
    "parking": "how soon a parked guest answers, and what fifty of them cost",
}
_CHOICES: dict[str, Collection[str]] = {
    "experiments": plans.EXPERIMENTS,
    "scenarios": SCENARIOS,
    "profiles": disks.PROFILES,
    "contenders": CONTENDERS,
}


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def _property(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _add_options(parser: argparse.ArgumentParser) -> None:
    """Those of the two suites that follow a plan."""
    which = parser.add_mutually_exclusive_group()
    for flag, plan, text in (
        ("--quick", plans.QUICK, "one sample for each line of the default suite"),
        ("--main", plans.MAIN, "the paper suite, without the paper's layouts"),
        ("--shared", plans.SHARED, "the targets for shared and hugetlb memory"),
        ("--any", plans.EVERYTHING, "choose from every combination, not only from a plan's"),
    ):
        which.add_argument(flag, dest="plan", action="store_const", const=plan, help=text)
    add = parser.add_argument
    for name, known in _CHOICES.items():
        text = f"only these, of: {', '.join(known)}"
        add(f"--{name}", type=_names(known), default=known, metavar="A,B", help=text)
    add("--smoke", action="store_true", help="only check that the plan runs, on a tiny guest")
    add("--no-libvirt", action="store_true", help="start QEMU directly, with libvirt's sandbox")
    add("--repeats", type=positive, metavar="N", help="samples of each, decided or not")
    text = f"repeat what is undecided up to N samples (default: {plans.MOST_REPEATS})"
    add("--max-repeats", type=positive, metavar="N", help=text)
    text = "take one sample of each, then repeat what is undecided until this time is up"
    add("--budget", type=positive, metavar="MINUTES", help=text)
    add("--window", type=positive, metavar="S", help="the longest that a restore is watched")
    add("--trace-ms", type=positive, metavar="MS", help="trace window of Halite's images")
    add("--read-ahead", type=positive, metavar="KIB", help="for stock peers on the slow disks")
    text = "a further property of the halite object; may be repeated"
    add("--object", type=_property, action="append", default=[], metavar="NAME=VALUE", help=text)
    add("--remake", action="store_true", help="make Halite's images anew")
    suites.add_store(parser)
    add("--output", type=Path, metavar="DIR", help="for the results (default: build/bench/TIME)")
    add("--force", action="store_true", help="replace results that are there")
    add("--change-host", action="store_true", help="enlarge the hugetlb pool meanwhile, if need be")
    add("--prepare", action="store_true", help="only make the saved guests and stock images")
    add("--list", action="store_true", help="print the samples that would be taken")
    add("--report", type=Path, metavar="JSON", help="only render these saved results")


def _plan(chosen: plans.Plan, options: argparse.Namespace) -> plans.Plan:
    plan = (chosen.smoke() if options.smoke else chosen).narrowed(
        options.experiments,
        options.scenarios,
        options.profiles,
        options.contenders,
        options.repeats or (1 if options.budget else None),
    )
    if options.budget or options.max_repeats:
        plan = replace(plan, repeat_until_s=math.inf)
    most_repeats = 0 if options.repeats else plan.most_repeats
    most_repeats = options.max_repeats or (plans.MOST_REPEATS if options.budget else most_repeats)
    window_s = options.window or plan.settings.window_s
    settings = replace(
        plan.settings,
        libvirt=plan.settings.libvirt and not options.no_libvirt,
        window_s=window_s,
        mmap_window_s=options.window or plan.settings.mmap_window_s,
        shortest_s=min(plan.settings.shortest_s, window_s / 6),
        trace_ms=options.trace_ms or plan.settings.trace_ms,
        read_ahead_kib=options.read_ahead or plan.settings.read_ahead_kib,
        properties=dict(options.object),
    )
    return replace(plan, settings=settings, most_repeats=most_repeats)


def _measure(plan: plans.Plan, options: argparse.Namespace, directory: Path) -> Results:
    if any(job.profile != "native" for job in plan.jobs()) and (lack := disks.missing()):
        sys.exit(f"bench: the slow disks need {lack}; or give --profiles native")
    if plan.settings.libvirt and (lack := libvirtd.missing()):
        sys.exit(f"bench: a private libvirtd needs {lack}; or give --no-libvirt")
    if not host.HALITE_QEMU.exists():
        sys.exit(f"bench: {host.HALITE_QEMU} is missing; run scripts/build")
    path = directory / "results.json"
    if path.exists() and not options.force:
        sys.exit(f"bench: {path} exists; give another --output, or --force")
    directory.mkdir(parents=True, exist_ok=True)
    results = Results(runner.describe(plan))
    try:
        with Rig(options.store, plan.settings) as rig:
            if options.remake:
                rig.store.forget_halite_images()
            if plan.settings.libvirt:
                if not all(SCENARIOS[group.scenario].guest.workload for group in plan.groups):
                    debian.files()  # Building the guest needs the host's network.
                rig.start_libvirtd()
            runner.run(plan, rig, results, path, 60 * (options.budget or math.inf))
    except KeyboardInterrupt:
        results.run["stopped"] = _INTERRUPTED
    results.write(path)
    return results


def _read(path: Path) -> Results:
    try:
        return Results.read(path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"bench: cannot read {path}: {error}")


def _follow_plan(suite: str, parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    plan = _plan(options.plan or (plans.PAPER if suite == "paper" else plans.TARGETS), options)
    if not plan.groups and not options.plan:
        plan = _plan(plans.PAPER, options)
    if not plan.groups:
        parser.error("the plan has no such samples; --any offers every combination")
    if options.list:
        for job in plan.jobs():
            print(*job[:5])
        return 0
    if options.prepare:
        with hugetlb.at_least(plan.hugetlb_mib(), options.change_host):
            runner.prepare(plan, options.store)
        return 0
    if options.report:
        results = _read(options.report)
        directory = options.output or options.report.parent
        directory.mkdir(parents=True, exist_ok=True)
    else:
        directory = options.output or host.BUILD / "bench" / time.strftime("%Y%m%d-%H%M%S")
        with hugetlb.at_least(plan.hugetlb_mib(), options.change_host):
            results = _measure(plan, options, directory)
    report.render(results, directory)
    print(report.verdict_tables(results))
    print(f"The tables and plots are in {directory / 'report.md'}")
    if failures := sum(bool(sample.error) for sample in results.samples):
        print(f"bench: {failures} samples failed; the report lists them", file=sys.stderr)
    if not options.report and results.run.get("stopped") == _INTERRUPTED:
        sys.exit("bench: interrupted; the report has the samples so far")
    return 1 if failures else 0


def main() -> int:
    named = sys.argv[1:2] if sys.argv[1:] and sys.argv[1] in _SUITES else []
    (suite,) = named or ["targets"]
    parser = argparse.ArgumentParser(
        prog=f"scripts/bench {suite if named else '[SUITE]'}",
        description="Measure Halite. docs/internals/benchmarking.md gives the method.",
        epilog="suites:\n" + "\n".join(f"  {name:<9}{text}" for name, text in _SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    arguments = sys.argv[1 + len(named) :]
    host.unwind_on_signals()
    if suite in ("targets", "paper"):
        _add_options(parser)
        return _follow_plan(suite, parser, parser.parse_args(arguments))
    module = importlib.import_module(f"workloads.bench.suites.{suite}")
    module.add_options(parser)
    module.run(parser.parse_args(arguments))
    return 0


if __name__ == "__main__":
    sys.exit(main())
