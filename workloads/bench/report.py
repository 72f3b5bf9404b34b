# SPDX-License-Identifier: LGPL-2.1-or-later
"""Renders results as Markdown tables, with their verdicts also as JSON."""

import json
from collections.abc import Sequence
from pathlib import Path

from workloads.bench import plots
from workloads.bench.pairs import Verdict, number, table, verdict_table
from workloads.bench.results import DERIVED, Figure, Results, write_whole
from workloads.bench.targets import SECTIONS
from workloads.bench.verdicts import Target, judge

_LEGEND = (
    "Targets are judged by the means of paired samples. Other figures are medians, with the "
    "range in brackets. `>` marks one that a timeout cut short. The slow disks limit rates and "
    "model no seeks. docs/internals/benchmarking.md has the method.\n"
)


def _sections(results: Results) -> dict[str, Sequence[Target]]:
    return SECTIONS[results.run.get("suite", "paper")]


def verdict_tables(results: Results) -> str:
    parts = []
    for title, targets in _sections(results).items():
        rows: list[Verdict | str] = []
        for target in targets:
            rows += [verdict for verdict, _ in judge(results, target)] or [target.measure]
        parts += [f"## {title}\n", verdict_table(rows)]
    return "\n".join(parts)


def _cell(figure: Figure | None) -> str:
    if not figure:
        return ""
    low, high = number(figure.low), number(figure.high)
    spread = f" ({low} to {high})" if low != high else ""
    return f"{'>' * figure.capped}{number(figure.median)}{spread}"


def _experiment_table(results: Results, experiment: str) -> str:
    samples = [sample for sample in results.samples if sample.experiment == experiment]
    metrics = [name for sample in samples for name in sample.metrics]
    metrics += [name for name in DERIVED if any(results.value(s, name) for s in samples)]
    metrics = list(dict.fromkeys(metrics))
    rows = [
        [results.label(case), name, len(results.select(case, name))]
        + [_cell(results.figure(case, name, metric)) for metric in metrics]
        for case, name in dict.fromkeys((sample.case, sample.contender) for sample in samples)
    ]
    return table(["Case", "Contender", "Samples", *metrics], rows)


def render(results: Results, directory: Path) -> None:
    """Write report.md, targets.json and the plots."""
    verdicts = [
        {**vars(verdict), "case": series[0].case._asdict()}
        for targets in _sections(results).values()
        for target in targets
        for verdict, series in judge(results, target)
    ]
    write_whole(directory / "targets.json", json.dumps(verdicts, indent=1) + "\n")

    run = table(["Run", ""], [(name, value) for name, value in results.run.items() if value])
    parts = ["# Benchmark results\n", run, _LEGEND, verdict_tables(results)]
    if failed := [(*s.case, s.contender, s.error) for s in results.samples if s.error]:
        header = ["Experiment", "Scenario", "Profile", "Contender", "Error"]
        parts += ["## Samples that failed\n", table(header, failed)]
    for experiment in dict.fromkeys(sample.experiment for sample in results.samples):
        parts += [f"## Experiment {experiment}\n", _experiment_table(results, experiment)]
    parts += [f"![{path.stem}]({path.name})\n" for path in plots.draw(results, directory)]
    write_whole(directory / "report.md", "\n".join(parts))
