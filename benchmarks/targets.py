"""The speed targets. Each yields its measurements for shapes multiplied by `scale`."""

import importlib.util
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax

import moreau_compile as mc
from benchmarks import control, loops, models
from benchmarks.models import Model
from benchmarks.timing import Contender, Ratio, race


class Result(NamedTuple):
    work: str
    against: str
    limit: float | None
    """The largest ratio that meets the target. None where the figure is only for comparison."""
    ratio: Ratio
    peak_bytes: tuple[int, int] = (0, 0)
    memory_limit: float | None = None


@dataclass(frozen=True)
class Bench:
    scale: float
    rounds: int

    def sized(self, *sizes: int) -> list[int]:
        return [round(size * self.scale) for size in sizes]

    def race(self, work: str, against: str, limit: float | None, ours: Contender, theirs: Contender) -> Result:
        return Result(work, against, limit, race(ours, theirs, self.rounds), (ours.peak_bytes, theirs.peak_bytes))

    def step(self, work: str, limit: float | None, model: Model, memory_limit: float | None = None) -> Result:
        return self.race(work, "backprop", limit, model.ours(), model.backprop())._replace(memory_limit=memory_limit)

    def large_mlp(self, activation: str = "relu", inside: bool = False, **rules: object) -> Model:
        *sizes, rows = self.sized(3072, 4000, 1000, 4000, 500)
        return models.mlp(sizes, rows, activation, inside, **rules)

    def convnet_shape(self) -> tuple[int, list[int], int]:
        *channels, rows = self.sized(16, 20, 20, 500)
        return 4 * self.sized(8)[0], channels, rows

    def compiles(self, work: str, against: str, limit: float, *makers: Callable[[], Contender]) -> Result:
        seconds: list[list[float]] = [[], []]
        for _ in range(3):
            for samples, make in zip(seconds, makers, strict=True):
                jax.clear_caches()
                samples.append(make().compile_seconds)
        return Result(work, against, limit, Ratio.of(*seconds))


def t1(bench: Bench) -> Iterator[Result]:
    yield bench.step("gbp, large MLP", 1.05, bench.large_mlp())
    yield bench.step("gbp, MLP 784-512-256", 1.05, models.mlp(bench.sized(784, 512, 256), *bench.sized(250)))
    yield bench.step("gbp, MLP 64-32-32", 1.05, models.mlp(bench.sized(64, 32, 32), *bench.sized(16)))
    yield bench.step("gbp, ConvNet", 1.05, models.convnet(*bench.convnet_shape()))
    yield bench.step("gbp, RNN", 1.05, models.recurrent("rnn", *bench.sized(100, 784, 16)))
    yield bench.step("gbp, LSTM", 1.05, models.recurrent("lstm", *bench.sized(128, 100, 32, 16)))
    yield bench.step("gbp, transformer", 1.05, models.transformer(4 * bench.sized(32)[0], *bench.sized(64, 32)))


def t2(bench: Bench) -> Iterator[Result]:
    yield bench.step("exact ibp, large MLP", 1.35, bench.large_mlp(weights="ibp"), memory_limit=1.3)


def t3(bench: Bench) -> Iterator[Result]:
    rules = {
        "10 gd steps": mc.MBP(solver="gd", step_size=0.5, iterations=10),
        "auto, up to 10": mc.MBP(iterations=10),
        "auto, all 10 (tol 0)": mc.MBP(iterations=10, tol=0),
    }
    for name, rule in rules.items():
        yield bench.step(f"mbp weights, {name}", 2.5, bench.large_mlp("tanh", True, weights=rule))
        yield bench.step(f"mbp both, {name}", 5, bench.large_mlp("tanh", True, weights=rule, states=rule))


def t4(bench: Bench) -> Iterator[Result]:
    yield bench.step("exact ibp, ConvNet", 1.6, models.convnet(*bench.convnet_shape(), weights="ibp"), memory_limit=1.3)


def t5(bench: Bench) -> Iterator[Result]:
    if importlib.util.find_spec("torch") is None:
        print("T5 needs PyTorch: pip install torch", file=sys.stderr)
        return
    from benchmarks.pytorch import convnet

    ours, shape = models.convnet(*bench.convnet_shape()).ours(), bench.convnet_shape()
    yield bench.race("gbp, ConvNet", "PyTorch", 1.3, ours, convnet(*shape, channels_last=False))
    yield bench.race("gbp, ConvNet", "PyTorch, channels last", 1.3, ours, convnet(*shape, channels_last=True))


def t6(bench: Bench) -> Iterator[Result]:
    model = models.recurrent("rnn", *bench.sized(100, 784, 16), states=mc.IBP(solver="factored"))
    yield bench.step("factored ibp, RNN", 0.75, model)


def t7(bench: Bench) -> Iterator[Result]:
    with jax.enable_x64():
        yield bench.race("pendulum to 1%", "optax.lbfgs", 0.25, *control.pendulum(*bench.sized(100)))


def t9(bench: Bench) -> Iterator[Result]:
    short, long = (models.recurrent("rnn", 32, steps, 4, weights="ibp") for steps in bench.sized(100, 10_000))
    yield bench.compiles("compile a scan of 10,000", "one of 100", 1.5, long.ours, short.ours)
    (layers,) = bench.sized(100)
    for name, rules in {
        "gbp": {},
        "ibp weights": {"weights": "ibp"},
        "mbp": {"weights": "mbp", "states": "mbp"},
    }.items():
        chain = models.mlp([64] * (layers + 1), 32, **rules)
        yield bench.compiles(f"compile a chain, {name}", "backprop", 2, chain.ours, chain.backprop)
    whole, half = (models.mlp([64] * (count + 1), 32, weights="ibp") for count in (2 * layers, layers))
    yield bench.compiles("compile twice the chain, ibp", "the chain", 2, whole.ours, half.ours)


def t10(bench: Bench) -> Iterator[Result]:
    for name, sizes, rows, steps in (("64-32", (64, 32), 32, 20_000), ("784-512-256", (784, 512, 256), 250, 200)):
        ratio = loops.run_against_scan(bench.sized(*sizes), *bench.sized(rows), steps, bench.rounds)
        yield Result(f"run, a step of MLP {name}", "lax.scan", 1.1, ratio)


def t12(bench: Bench) -> Iterator[Result]:
    def python(*arguments: str) -> Contender:
        return Contender(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))

    spec, importing = Path(__file__).parents[1] / "specs" / "digits.yaml", python("-c", "import jax")
    yield bench.race("--help", "import jax", 1, python("-m", "moreau_compile", "--help"), importing)
    yield bench.race("check", "import jax", 1.5, python("-m", "moreau_compile", "check", str(spec)), importing)


TARGETS = {target.__name__.upper(): target for target in (t1, t2, t3, t4, t5, t6, t7, t9, t10, t12)}
"""T11 is the memory of T2 and T4. T8 is an experiment."""
