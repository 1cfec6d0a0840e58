"""The report's plots, as SVG. Each draws a bounded number of marks, whatever the model's size."""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

BEFORE, AFTER = "#c2410c", "#1d4ed8"

_POINTS = 512
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ray-smooth",
    "text.parse_math": False,  # users' names stay text
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}

Arguments = ParamSpec("Arguments")
Curve = tuple[Sequence[float], Sequence[float]]


def _svg(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Markup]:
    @wraps(draw)
    def drawn(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Markup:
        text = io.StringIO()
        with matplotlib.rc_context(_STYLE):
            empty = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            draw(*args, **kwargs).savefig(text, format="svg", metadata=empty)
        return Markup(text.getvalue()[text.getvalue().index("<svg") :])  # matplotlib escapes text

    return drawn


def _panels(count: int, height: float = 2.6, across: int = 2) -> tuple[Figure, list[Any]]:
    across = min(across, count)
    down = -(-count // across)
    figure = Figure((9.6, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def _logarithmic(axes: Any) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    steps = (1,) if high > 100 * low else (1, 2, 5) if high > 4 * low else range(1, 10)
    axes.yaxis.set_major_locator(LogLocator(subs=steps, numticks=9))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y", color="#e5e7eb")


@_svg
def channels(sites: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    figure, panels = _panels(len(sites))
    for axes, (name, sides) in zip(panels, sites.items(), strict=True):
        starts = np.unique(np.linspace(0, len(sides[0]), _POINTS, endpoint=False).astype(int))
        for values, label, color in zip(sides, ("before", "after"), (BEFORE, AFTER), strict=True):
            tops = np.maximum.reduceat(values, starts)
            axes.plot(starts, np.where(tops > 0, tops, np.nan), color=color, lw=0.7, label=label)
        axes.set(title=name, xlabel="channel", ylabel="largest activation")
        _logarithmic(axes)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


@_svg
def errors(appliers: Mapping[str, tuple[Curve, Curve]]) -> Figure:
    figure, panels = _panels(len(appliers), 2.2)
    for axes, (name, (before, after)) in zip(panels, appliers.items(), strict=True):
        axes.plot(*before, ".-", color=BEFORE, lw=1, label="unsmoothed")
        axes.plot(*after, ".-", color=AFTER, lw=1, label="smoothed")
        axes.set(title=name, xlabel="layer", ylabel="relative error")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _logarithmic(axes)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


@_svg
def alphas(curves: Mapping[str, Curve], chosen: Mapping[str, float]) -> Figure:
    figure, (axes,) = _panels(1, 3.2)
    axes.axhline(1, color="#6b7280", lw=1, label="no smoothing")
    for name, curve in curves.items():
        (line,) = axes.plot(*curve, ".-", lw=1.2, label=name)
        axes.axhline(chosen[name], color=line.get_color(), lw=1, ls=":")
    axes.set(xlabel="alpha", ylabel="error, as a share of the unsmoothed")
    _logarithmic(axes)
    figure.legend(loc="outside right upper")
    return figure


@_svg
def coverage(tokens_LE: np.ndarray, layers: Sequence[int]) -> Figure:
    figure, (axes,) = _panels(1, min(1.6 + 0.05 * len(layers), 5))
    colors = matplotlib.colormaps["viridis"].with_extremes(under="#dc2626", bad="#ffffff")
    image = axes.imshow(
        np.maximum(tokens_LE, 0.5),
        cmap=colors,
        norm=LogNorm(1, max(np.nanmax(tokens_LE), 10)),
        aspect="auto",
        interpolation="none",
    )
    rows = range(0, len(layers), -(-len(layers) // 12))
    axes.set(xlabel="expert", ylabel="layer", yticks=rows, yticklabels=[layers[r] for r in rows])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    bar = figure.colorbar(
        image, label="tokens", extend="min", format=FuncFormatter(lambda v, _: f"{v:g}")
    )
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    return figure


@_svg
def gate(worst: Curve, tolerance: float) -> Figure:
    figure, (axes,) = _panels(1, 2.2)
    axes.plot(worst[0], np.maximum(worst[1], 1e-9), ".-", color=AFTER, lw=1, label="worst output")
    axes.axhline(tolerance, color=BEFORE, lw=1, label="limit")
    axes.set(xlabel="layer", ylabel="relative error")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _logarithmic(axes)
    figure.legend(loc="outside right upper")
    return figure


@_svg
def frontier(estimated: Curve, export: tuple[float, float]) -> Figure:
    """Sizes are in bytes."""
    figure, (axes,) = _panels(1, 3.2)
    axes.plot(*estimated, "-", color=AFTER, lw=1.2, label="estimated")
    axes.plot(*export, "o", color=BEFORE, label="this export, measured")
    axes.set(xlabel="size", ylabel="KL divergence")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    _logarithmic(axes)
    figure.legend(loc="outside right upper")
    return figure


@_svg
def bars(values: Mapping[str, float], label: str, mark: float | None = None) -> Figure:
    figure, (axes,) = _panels(1, 0.8 + 0.3 * len(values))
    drawn = axes.barh(range(len(values)), list(values.values()), 0.6, color=AFTER)
    axes.bar_label(drawn, fmt="%.3g", padding=3)
    axes.set(xlabel=label, yticks=range(len(values)), yticklabels=[name[:70] for name in values])
    if mark is not None:
        axes.axvline(mark, color=BEFORE, lw=1, label="unsmoothed")
        figure.legend(loc="outside right upper")
    axes.invert_yaxis()
    return figure
