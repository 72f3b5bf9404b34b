# SPDX-License-Identifier: LGPL-2.1-or-later
"""SVG plots of the restores: the time to the first reply, and work done against time."""

import re
from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workloads.bench.contenders import CONTENDERS
from workloads.bench.pairs import number
from workloads.bench.results import Case, Results, Sample

# Text stays text, and the same results give the same bytes.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "halite",
    "font.size": 9,
    "text.parse_math": False,
}


def _colour(contender: str) -> tuple[float, ...] | str:
    """The same in every plot."""
    others = [name for name in CONTENDERS if name not in ("halite", "resident")]
    if contender not in others:
        return "black" if contender == "halite" else "grey"
    index = others.index(contender)
    return matplotlib.colormaps["tab20"]((2 * index + index // 10) % 20)


def _draw_first_replies(axes: Axes, results: Results, case: Case) -> None:
    names = [name for name in results.contenders(case) if name != "resident"]
    for figure in filter(None, (results.figure(case, name, "first_reply_s") for name in names)):
        spread = [[figure.median - figure.low], [figure.high - figure.median]]
        colour = _colour(figure.contender)
        bar = axes.barh(figure.contender, figure.median, xerr=spread, color=colour, ecolor="grey")
        axes.bar_label(bar, [">" * figure.capped + number(figure.median)], padding=3)
    if own := results.figure(case._replace(profile="native"), "resident", "first_reply_s"):
        axes.axvline(own.median, color="grey", linestyle=":")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("seconds to the first reply (dotted: resident)")


def _typical(results: Results, samples: list[Sample]) -> Sample:
    return sorted(samples, key=lambda s: results.value(s, "lost_s") or 0)[len(samples) // 2]


def _draw_work(axes: Axes, results: Results, case: Case) -> None:
    groups = {"resident": results.residents(case.scenario)}
    groups |= {name: results.select(case, name) for name in results.contenders(case)}
    for name, samples in groups.items():
        if samples := [sample for sample in samples if sample.curve]:
            seconds, work = zip(*_typical(results, samples).curve, strict=True)
            style = ":" if name == "resident" else "-"
            axes.step(seconds, work, style, where="post", label=name, color=_colour(name))
    axes.set_xlabel("seconds since exec")
    axes.set_ylabel("work done (requests or pages)")
    if axes.lines:
        axes.legend(fontsize="small")


def _plot(
    results: Results,
    cases: list[Case],
    draw_case: Callable[[Axes, Results, Case], None],
    path: Path,
) -> Path:
    figure = Figure(figsize=(4.4 * len(cases), 3.4), layout="constrained")
    for column, case in enumerate(cases, 1):
        axes = figure.add_subplot(1, len(cases), column)
        axes.set_title(results.label(case))
        draw_case(axes, results, case)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    return path


def draw(results: Results, directory: Path) -> list[Path]:
    paths = []
    with matplotlib.rc_context(_STYLE):
        for scenario in dict.fromkeys(case.scenario for case in results.cases("restore")):
            cases = [case for case in results.cases("restore") if case.scenario == scenario]
            stem = re.sub(r"[^\w-]", "_", scenario)
            for name, draw_case in (("first-reply", _draw_first_replies), ("work", _draw_work)):
                paths.append(_plot(results, cases, draw_case, directory / f"{stem}-{name}.svg"))
    return paths
