"""How reading a table scales with its rows and columns: `python -m benchmarks.tables`."""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import moreau_compile as mc
from moreau_compile.data import load_dataset

SPEC = """
nodes: [{op: dense, features: 2}]
objective: {op: cross_entropy, target: y}
data: {source: csv, target: y, test: 0.2, standardize: true}
train: {steps: 2}
"""
SIZES = [(100_000, 8, 2), (1_000_000, 8, 2), (1000, 0, 500), (1000, 0, 5000)]
"""Rows, number columns and categorical columns."""
MEMORY_ROWS, MEMORY_LEVELS = 50_000, 3000


def write_table(path: Path, row_count: int, number_count: int, category_count: int, level_count: int = 5) -> Path:
    random, levels = np.random.default_rng(0), np.array([f"level {index}" for index in range(level_count)])
    columns = {f"n{index}": random.normal(size=row_count).round(5) for index in range(number_count)}
    columns |= {f"c{index}": random.choice(levels, row_count) for index in range(category_count)}
    pa.csv.write_csv(pa.table(columns | {"y": random.integers(0, 2, row_count)}), path)
    return path


def measure_loading(path: Path) -> tuple[float, float]:
    """Return the CPU and wall seconds to infer the schema, split the rows, and check and standardize them."""
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    graph = mc.loads(SPEC, {"data.path": path})
    load_dataset(graph.sections["data"], graph)
    return time.process_time() - cpu_start, time.perf_counter() - wall_start


def measure_peak_memory(path: Path) -> float:
    """Return the peak resident gigabytes of this process after a run on `path`."""
    mc.run(mc.loads(SPEC, {"data.path": path}), out=path.with_suffix(""), report=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        small = write_table(directory / "small.csv", 100, 1, 1)
        large = write_table(directory / "levels.csv", MEMORY_ROWS, 1, 1, MEMORY_LEVELS)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            baseline, peak = pool.map(measure_peak_memory, (small, large))
        counted = 8 * MEMORY_ROWS * (MEMORY_LEVELS + 1) / 1e9
        print(f"a run on {MEMORY_ROWS:,} rows with {MEMORY_LEVELS:,} levels: peak {peak:.2f} GB,", end=" ")
        print(f"{peak - baseline:.2f} GB more than on 100 rows; the memory check counts {counted:.2f} GB")

        measure_loading(small)  # Imports are not measured.
        print("| rows | number columns | categorical columns | CPU seconds | wall seconds |\n|---|---|---|---|---|")
        for size in SIZES:
            cpu, wall = measure_loading(write_table(directory / "table.csv", *size))
            print(f"| {' | '.join(f'{count:,}' for count in size)} | {cpu:.2f} | {wall:.2f} |")


if __name__ == "__main__":
    main()
