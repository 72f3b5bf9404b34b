# SPDX-License-Identifier: LGPL-2.1-or-later
"""The benchmark harness runs, and judges what it measured. Nothing here depends on speed."""

import json
import random
import signal
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from workloads import disks, host, libvirtd
from workloads.bench import pairs, plan, report, schedule, targets
from workloads.bench.results import Case, Results, Sample


def command(*args):
    return [sys.executable, "-m", "workloads.bench", *map(str, args)]


def bench(*args):
    return subprocess.run(
        command(*args), cwd=host.ROOT, capture_output=True, text=True, timeout=600
    )


def smoke(tmp_path, *args):
    done = bench(*args, "--smoke", "--store", tmp_path / "store", "--output", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    return done.stdout, Results.read(tmp_path / "out/results.json")


def test_the_default_suite_has_a_verdict_for_every_line_through_libvirt(halite_qemu, tmp_path):
    if lack := libvirtd.missing() or disks.missing():
        pytest.skip(f"needs {lack}")
    printed, results = smoke(tmp_path, "--profiles", "native,cloud")

    # The tiny guest is bare metal, which leaves out the two lines that are only for Debian.
    lacking = [line for line in printed.splitlines() if "not measured" in line]
    assert len(lacking) == 2 and "to a stock restore" in lacking[0] and "Debian" in lacking[1]
    assert all(target.measure in printed for target in targets.TARGETS)
    for contender in ("halite", "halite-plain"):
        (sample,) = results.select(Case("lost-time", "tiny", "cloud"), contender)
        assert sample.metrics["before_qemu_s"] > 0
        assert sample.halite[0]["restore"]["mode"] == "lazy"
    (stock,) = results.select(Case("wake", "tiny", "native"), "zstd")
    assert stock.metrics["image_mib"] < 12, "virsh save did not compress the 16 MiB"


@pytest.mark.slow
def test_the_paper_suite_writes_results_tables_and_plots(halite_qemu, tmp_path):
    contenders = "halite,halite-plain,zstd,mmap,order-access"
    profiles = "native" if disks.missing() else "native,hdd"
    _, results = smoke(tmp_path, "paper", "--profiles", profiles, "--contenders", contenders)
    out = tmp_path / "out"
    native = {group.experiment for group in plan.PAPER.groups if "native" in group.profiles}
    assert {sample.experiment for sample in results.samples} == native
    (ours,) = results.select(Case("restore", "tiny", "native"), "halite")
    assert ours.curve[-1][1] > 0
    assert ours.halite[0]["restore"]["status"] == "completed"
    (filled,) = results.select(Case("fill", "tiny", "native"), "halite")
    assert filled.metrics["cpu_s"] > 0
    if "hdd" in profiles:
        (cycled,) = results.select(Case("restore", "tiny-cycled", "hdd"), "halite-plain")
        assert results.value(cycled, "reply_overhead_s") is not None
    verdicts = json.loads((out / "targets.json").read_text())
    assert {"measure", "target", "case", "measured", "value", "met"} < verdicts[0].keys()
    assert all(
        (v["outcome"] != "undecided") == (v["case"]["experiment"] == "image") for v in verdicts
    )
    for plot in ("tiny-work.svg", "tiny-first-reply.svg"):
        assert "halite" in "".join(ElementTree.parse(out / plot).getroot().itertext())

    assert bench("--report", out / "results.json", "--output", tmp_path / "again").returncode == 0
    assert (tmp_path / "again/report.md").read_text() == (out / "report.md").read_text()


def test_an_interrupted_run_leaves_a_report(halite_qemu, tmp_path):
    options = ["paper", "--smoke", "--experiments", "pause", "--repeats", 1000]
    options += ["--store", tmp_path / "store", "--output", tmp_path]
    with subprocess.Popen(command(*options), cwd=host.ROOT, stdout=subprocess.DEVNULL) as child:
        try:
            host.wait_for((tmp_path / "results.json").exists, "a sample")
        finally:
            child.send_signal(signal.SIGTERM)
    assert child.returncode == 1
    text = (tmp_path / "report.md").read_text()
    assert "it was interrupted" in text
    assert "| halite |" in text.partition("## Experiment pause")[2]


def restore_sample(contender, profile, repeat, delay_s, capped=False):
    """A guest that does 100 units of work a second once it has waited for `delay_s`."""
    curve = [(0, 0), *((delay_s + seconds, 100 * seconds) for seconds in (0.5, 1, 2, 3))]
    metrics = {"running_s": delay_s, "first_reply_s": delay_s + 0.5}
    return Sample(
        "restore", "apache", profile, contender, repeat, metrics, ["lost_s"] * capped, curve
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "capped", "row"),
    [
        ([0.1, 0.2, 0.3], [2, 2, 2], "", "0.2 / zstd 2 | 0.1 | -0.0242 to 0.224 | 3 | ≤ 0.5 | met"),
        ([1.4, 1.5, 1.6], [2, 2, 2], "", "| 0.75 | 0.626 to 0.874 | 3 | ≤ 0.5 | MISSED"),
        ([0.4, 0.8, 1.2], [2, 2, 2], "", "| 0.4 | -0.0968 to 0.897 | 3 | ≤ 0.5 | undecided"),
        ([0.2, 0.2], [2, 2], "", "| 0.1 |  | 2 | ≤ 0.5 | undecided"),
        # The host's drift, which pairing cancels.
        ([0.8, 1, 1.2], [2, 2.5, 3], "", "| 0.4 | 0.4 to 0.4 | 3 | ≤ 0.5 | met"),
        ([0.1, 0.1, 0.1], [-0.2, 0.1, 0.4], "", "| 1 | unbounded | 3 | ≤ 0.5 | undecided"),
        ([0.2] * 3, [2] * 3, "halite", ">0.2 / zstd 2 | 0.1 | 0.1 to 0.1 | 3 | ≤ 0.5 | MISSED"),
        ([0.2] * 3, [2] * 3, "zstd", "zstd >2 | 0.1 | 0.1 to 0.1 | 3 | ≤ 0.5 | met"),
        ([1.5] * 3, [2] * 3, "zstd", "zstd >2 | 0.75 | 0.75 to 0.75 | 3 | ≤ 0.5 | undecided"),
    ],
)
def test_lost_work_is_judged_against_the_best_peer_by_its_interval(ours, theirs, capped, row):
    samples = [restore_sample("raw", "cloud", 1, 8)]
    for repeat, delays in enumerate(zip(ours, theirs, strict=True), 1):
        samples.append(restore_sample("resident", "native", repeat, 0))
        for name, delay_s in zip(("halite", "zstd"), delays, strict=True):
            samples.append(restore_sample(name, "cloud", repeat, delay_s, name == capped))
    table = report.verdict_tables(Results({"accelerators": {"apache": "tcg"}}, samples))
    (line,) = (line for line in table.splitlines() if "slow disks, to the best eager" in line)
    assert row in line


def test_the_interval_covers_the_true_ratio_as_often_as_it_says():
    rng, covered = random.Random(1), 0
    for _ in range(2000):
        drifts = [rng.gauss(1, 0.1) for _ in range(4)]
        drawn = [(0.6 * d + rng.gauss(0, 0.4), 2 * d + rng.gauss(0, 0.2)) for d in drifts]
        low, high = pairs.ratio_interval(*zip(*drawn, strict=True))
        covered += low <= 0.3 <= high
    assert covered / 2000 == pytest.approx(pairs.CONFIDENCE, abs=0.015)


def test_further_rounds_measure_only_what_is_undecided():
    def take(job):
        """The first reply after a plain save is right at its target, and all else is clear."""
        delays = {"resident": 0, "halite": 0.01, "zstd": 2, "raw": 8}
        delay_s = delays.get(job.contender, 0.4 + 0.1 * (-1) ** job.repeat)
        results.samples.append(restore_sample(job.contender, job.profile, job.repeat, delay_s))
        return job.contender, job.brief

    results = Results({"accelerators": {"apache": "tcg"}})
    group = plan.Group("restore", "apache", ["cloud"], ["halite", "halite-plain", "zstd", "raw"])
    for job in plan.Plan([group]).jobs():
        take(job)
    rounds = {}
    for job in schedule.further_jobs(results, replace(plan.PAPER, most_repeats=5)):
        rounds.setdefault(job.repeat, []).append(take(job))

    whole = [("resident", False), ("halite", False), ("zstd", False), ("halite-plain", True)]
    brief = [("resident", True), ("halite-plain", True), ("zstd", True)]
    assert rounds == {2: whole[:1] + whole[:0:-1], 3: whole, 4: brief[:1] + brief[:0:-1], 5: brief}


def test_a_contender_that_keeps_failing_is_given_up():
    samples = [
        Sample("fill", "apache", "native", name, 1, {"cpu_s": 1}) for name in ("halite", "zstd")
    ]
    results = Results({"accelerators": {"apache": "tcg"}}, samples)
    for job in schedule.further_jobs(results, plan.PAPER):
        samples.append(Sample(**job._asdict(), error="no"))
    assert results.rounds("fill", "apache") == 3


def test_a_misspelt_name_is_misuse():
    done = bench("--contenders", "halite,zsdt")
    assert done.returncode == 2
    assert "'zsdt' is not one of" in done.stderr
