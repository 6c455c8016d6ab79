"""The table and the chart in docs/performance.md."""

import statistics
from typing import NamedTuple

from benchmarks import page
from benchmarks.contest import OURS, PEERS

_FIGURES = OURS, *PEERS, "Against the fastest", "Against the machine"
HEADER = f"| Kernel | Size | {' | '.join(_FIGURES)} |\n|---|---|{'--:|' * len(_FIGURES)}"


class Machine(NamedTuple):
    description: str
    bytes_per_second: float
    flops: float


def ratio(result):
    return result.speed_against(result.fastest_peer)


def row(result, machine):
    case, seconds = result.case, result.seconds[OURS]
    times = [
        f"{result.seconds[x] * 1e3:.3g}" if x in result.seconds else "" for x in (OURS, *PEERS)
    ]
    if case.flops:
        share = f"{case.flops / seconds / machine.flops:.0%} of FMA peak"
    else:
        share = f"{result.bytes_moved / seconds / machine.bytes_per_second:.0%} of bandwidth"
    name = f"**{case.name}**" if case.is_headline else case.name
    return f"| {' | '.join([name, case.size, *times, f'{ratio(result):.2f}', share])} |"


def summary(results, machine):
    lines = [
        f"{machine.description}. Measured in the same run: memory bandwidth "
        f"{machine.bytes_per_second / 1e9:.1f} GB/s, FMA peak {machine.flops / 1e9:.0f} GFLOP/s."
    ]
    if headline := [ratio(x) for x in results if x.case.is_headline]:
        lines.append(
            f"Over the {len(headline)} cases in bold, against the fastest peer on each: geometric "
            f"mean {statistics.geometric_mean(headline):.2f}, worst {min(headline):.2f}."
        )
    return "\n".join(lines)


def write(results, machine, overheads):
    table = "\n".join([HEADER, *(row(result, machine) for result in results)])
    page.rewrite("kernels", f"{summary(results, machine)}\n\n{table}\n\n{overheads}")
    _chart(results, page.PATH.with_suffix(".png"))


def _chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.26 * len(results) + 1), layout="constrained")
    axes, ratios = figure.subplots(), [ratio(x) for x in results]
    bars = axes.barh(
        [f"{x.case.name}, {x.case.size}" for x in results],
        [value - 1 for value in ratios],
        left=1,
        color=["#1b7f79" if value >= 1 else "#c8553d" for value in ratios],
    )
    labels = [f"{ratio(x):.2f} ({x.fastest_peer})" for x in results]
    axes.bar_label(bars, labels, padding=3, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(*ratios, 1) / 1.8, max(*ratios, 1) * 1.8)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("speed against the fastest peer (higher is better)")
    axes.tick_params(labelsize=8)
    axes.margins(y=0.01)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)
