"""Ten times the batch, width, depth and horizon, against the growth that the count of operations predicts."""

from collections.abc import Iterator

import jax

import moreau_compile as mc
from benchmarks import control, models
from benchmarks.targets import Bench, Result
from benchmarks.timing import Contender, compiled
from moreau_compile.compiler.strategy import ridge_cost


def _operations(rows: int, width: int, depth: int) -> float:
    """A layer costs a forward product, a reverse one, and the ridge solve in place of the weights' gradient."""
    return depth * rows * width**2 * (2 + ridge_cost(rows, width + 1, width))


def _mlp(rows: int, width: int, depth: int) -> Contender:
    return models.mlp([width] * (depth + 1), rows, weights="ibp").ours()


def _pendulum(horizon: int) -> Contender:
    program = mc.compile(mc.load(control.SPEC, {"nodes.swing.length": horizon, "nodes.swing.dt": 2 / horizon}))
    return compiled(program.value_and_directions, program.init(jax.random.key(0)))


def growth(bench: Bench) -> Iterator[Result]:
    def compare(work: str, predicted: float, memory: float, large: Contender, usual: Contender) -> Result:
        return bench.race(f"10× {work}", "the usual size", predicted, large, usual)._replace(memory_limit=memory)

    usual = {"rows": 250, "width": 512, "depth": 3}
    for name, memory in (("rows", 10), ("width", 100), ("depth", 10)):
        large = usual | {name: 10 * usual[name]}
        yield compare(
            f"{name}, ibp MLP", _operations(**large) / _operations(**usual), memory, _mlp(**large), _mlp(**usual)
        )
    convnets = (models.convnet(32, (16, 20, 20), rows, weights="ibp").ours() for rows in (2500, 250))
    yield compare("rows, ibp ConvNet", 10, 10, *convnets)
    rnns = (models.recurrent("rnn", 100, steps, 16, states=mc.IBP(solver="factored")).ours() for steps in (7840, 784))
    yield compare("steps, factored RNN", 10, 10, *rnns)
    with jax.enable_x64():
        yield compare("horizon, dual pendulum", 10, 10, _pendulum(1000), _pendulum(100))
