# SPDX-License-Identifier: LGPL-2.1-or-later
"""The benchmark harness runs, and judges what it measured. Nothing here depends on speed."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from workloads import disks, host
from workloads.bench import plan, report
from workloads.bench.results import Case, Results, Sample


def bench(*args):
    command = [sys.executable, "-m", "workloads.bench", *map(str, args)]
    return subprocess.run(command, cwd=host.ROOT, capture_output=True, text=True, timeout=600)


def test_a_smoke_run_writes_results_tables_and_plots(halite_qemu, tmp_path):
    profiles = "native" if disks.missing() else "native,cloud"
    out = tmp_path / "out"
    done = bench("--smoke", "--profiles", profiles, "--store", tmp_path / "store", "--output", out)
    assert done.returncode == 0, done.stderr

    results = Results.read(out / "results.json")
    assert {s.experiment for s in results.samples} == {g.experiment for g in plan.SMOKE.groups}
    (ours,) = results.select(Case("restore", "tiny", "native"), "halite")
    assert ours.curve[-1][1] > 0
    assert ours.halite[0]["restore"]["status"] == "completed"
    assert json.loads((out / "targets.json").read_text())
    for plot in ("tiny-work.svg", "tiny-first-reply.svg"):
        assert "halite" in "".join(ElementTree.parse(out / plot).getroot().itertext())

    assert bench("--report", out / "results.json", "--output", tmp_path / "again").returncode == 0
    assert (tmp_path / "again/report.md").read_text() == (out / "report.md").read_text()


def restore_sample(contender, profile, delay_s, capped=()):
    """A guest that does 100 units of work a second once it has waited for `delay_s`."""
    curve = [(0, 0), *((delay_s + seconds, 100 * seconds) for seconds in (0.5, 1, 2, 3))]
    metrics = {"first_reply_s": delay_s + 0.5}
    return Sample("restore", "web", profile, contender, 1, metrics, list(capped), curve)


@pytest.mark.parametrize(
    ("delay_s", "capped", "row"),
    [
        (0.2, [], "halite 0.2 / zstd 2 | 0.1 | ≤ 0.5 | met"),
        (1.5, [], "halite 1.5 / zstd 2 | 0.75 | ≤ 0.5 | MISSED"),
        (0.2, ["lost_s"], "halite >0.2 / zstd 2 | 0.1 | ≤ 0.5 | MISSED"),
    ],
)
def test_lost_work_is_judged_against_the_best_peer(delay_s, capped, row):
    samples = [
        restore_sample("resident", "native", 0),
        restore_sample("raw", "cloud", 8),
        restore_sample("zstd", "cloud", 2),
        restore_sample("halite", "cloud", delay_s, capped),
    ]
    table = report.targets_table(Results({"accelerators": {"web": "tcg"}}, samples))
    assert f"Work lost (s), slow disks, to the best stock peer | web (tcg), cloud | {row}" in table


def test_a_misspelt_name_is_misuse():
    done = bench("--contenders", "halite,zsdt")
    assert done.returncode == 2
    assert "'zsdt' is not one of" in done.stderr
