"""The operators' times as a figure, with one panel for each problem and thread count."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terrazzo.bench.operators.benchmark import Measurement, by_problem
from terrazzo.bench.packages import is_installed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = (".png", ".svg", ".pdf")
_PANEL_INCHES = (6.5, 4.2)


def check_plot_file(path: Path) -> None:
    """Refuse a plot that could not be written, before minutes are spent on a run."""
    if not is_installed("matplotlib"):
        raise ValueError('--plot needs matplotlib: in Terrazzo\'s checkout, run pip install ".[plot]"')
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise ValueError(f"--plot is {path}; it should be a file that ends in one of {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot is {path}; it should be in a folder that exists")


def save_plot(measurements: Sequence[Measurement], title: str, thread_counts: int, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = by_problem(measurements)
    columns = min(thread_counts, 4)
    rows = -(-len(groups) // columns)
    figure = Figure(figsize=(_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows), layout="constrained")
    figure.suptitle(f"{title}: medians, lower is better")
    styles = _styles(measurements)
    for index, (name, group) in enumerate(groups.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, title=name)
        correct = [one for one in group if one.correct]
        if group[0].m is None:
            _draw_bars(axes, correct, styles)
        elif correct:
            _draw_curves(axes, correct, styles, legend=index % columns == 0)
    figure.savefig(path, dpi=120)


def _styles(measurements: Sequence[Measurement]) -> dict[str, dict[str, Any]]:
    """Give each contender one look for every panel: Terrazzo's solid, peers dashed."""
    from matplotlib import colormaps

    names = dict.fromkeys(one.contender for one in measurements)
    styles: dict[str, dict[str, Any]] = {}
    for index, name in enumerate(names):
        ours = name.startswith("terrazzo")
        styles[name] = {
            "color": colormaps["tab20"](2 * index % 20 + index // 10 % 2),
            "linestyle": "-" if ours else "--",
            "linewidth": 2.2 if ours else 1.2,
            "marker": "o" if ours else "x",
            "markersize": 4,
        }
    return styles


def _draw_curves(
    axes: "Axes", measurements: Sequence[Measurement], styles: dict[str, dict[str, Any]], legend: bool
) -> None:
    for name, style in styles.items():
        if own := [one for one in measurements if one.contender == name]:
            axes.loglog([one.m or 0 for one in own], [one.median * 1e3 for one in own], label=name, **style)
    if ours := [one for one in measurements if one.contender == "terrazzo"]:
        floor = [one.median * 1e3 * max(one.bandwidth_share, one.fma_share) for one in ours]
        axes.loglog([one.m or 0 for one in ours], floor, "k:", label="roofline (FP8, f32 FMA)")
    batches = sorted({one.m for one in measurements if one.m})
    axes.set_xticks(batches, [str(m) for m in batches], fontsize="small")
    axes.set_xticks([], minor=True)
    axes.set(xlabel="M", ylabel="ms")
    axes.grid(alpha=0.25)
    if legend:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)


def _draw_bars(axes: "Axes", measurements: Sequence[Measurement], styles: dict[str, dict[str, Any]]) -> None:
    names = [one.contender for one in measurements]
    times = [one.median * 1e3 for one in measurements]
    bars = axes.barh(names, times, color=[styles[name]["color"] for name in names])
    axes.bar_label(bars, fmt="%.3g", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("ms")
