"""Training steps at sizes that fill a GPU, in float32. On a CPU, shrink them with `--scale`."""

from collections.abc import Iterator

from benchmarks import models
from benchmarks.targets import Bench, Result


def measure_gpu_steps(bench: Bench) -> Iterator[Result]:
    """Yield the time of a step under `gbp` and under exact `ibp` on the weights, relative to backprop."""
    head_count, (head_size, position_count, sequence_count) = 8, bench.sized(64, 512, 32)
    *channels, image_count = bench.sized(64, 256, 256, 512)
    for rule, mlp_limit, limit in (("gbp", 1.1, 1.1), ("ibp", 3, None)):
        yield bench.step(f"{rule}, large MLP", mlp_limit, bench.large_mlp(weights=rule))
        yield bench.step(f"{rule}, wide ConvNet", limit, models.convnet(32, channels, image_count, weights=rule))
    transformer = models.transformer(head_count * head_size, position_count, sequence_count, head_count)
    yield bench.step("gbp, transformer block", 1.1, transformer)
