"""Prints each speed target with its ratio, its spread and its peak memory. Run it on an idle machine."""

import argparse
import os
import platform

import jax

from benchmarks.gpu import measure_gpu_steps
from benchmarks.grid import sweep
from benchmarks.growth import growth
from benchmarks.targets import TARGETS, Bench, Result

WORST_SHOWN = 25


def _verdict(value: float, limit: float | None) -> str:
    return "" if limit is None else f" {'met' if value <= limit else 'MISSED'} (≤ {limit:.3g})"


def line(result: Result) -> str:
    ratio, (ours, theirs) = result.ratio, result.peak_bytes
    text = f"{result.work:<48}{ratio.median:6.2f}× [{ratio.low:.2f}, {ratio.high:.2f}] {result.against}"
    text += f"{_verdict(ratio.median, result.limit)}; {ratio.ours * 1e3:.4g} against {ratio.theirs * 1e3:.4g} ms"
    if ours and theirs:
        text += f"; peak {ours / 1e6:.3g} MB, {ours / theirs:.2f}×{_verdict(ours / theirs, result.memory_limit)}"
    return text


def main() -> None:
    groups = TARGETS | {"GROWTH": growth, "GPU": measure_gpu_steps}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", type=str.upper, help=f"any of {', '.join(groups)}, GRID; by default those for this device"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the targets' shapes")
    parser.add_argument("--rounds", type=int, default=9, help="timings of each contender")
    parser.add_argument("--ops", nargs="+", default=[], help="limits the grid to these ops")
    given = parser.parse_args()
    chosen = given.groups or (["GPU"] if jax.default_backend() == "gpu" else [*TARGETS, "GROWTH", "GRID"])
    for name in set(chosen) - {*groups, "GRID"}:
        parser.error(f"unknown group {name}")
    print(f"{jax.devices()[0].device_kind}, {platform.machine()}, {os.cpu_count()} cores, JAX {jax.__version__}")
    print("Each ratio is ours over theirs: the median, with the quartiles in brackets.")
    for name in filter(groups.__contains__, chosen):
        for result in groups[name](Bench(given.scale, given.rounds)):
            print(f"{name:<7}{line(result)}", flush=True)
    if "GRID" in chosen:
        results = []
        for result in sweep(given.ops, min(given.rounds, 3)):
            results.append(result)
            print(f"GRID   {line(result)}", flush=True)
        print("\nThe worst of the grid:")
        for result in sorted(results, key=lambda result: -result.ratio.median)[:WORST_SHOWN]:
            print(f"       {line(result)}")


if __name__ == "__main__":
    main()
