"""The ConvNet in PyTorch, which is no dependency: only this comparison needs it."""

from collections.abc import Sequence

import torch
from torch import nn

from benchmarks.models import CLASSES
from benchmarks.timing import Contender


def convnet(side: int, channels: Sequence[int], rows: int, channels_last: bool) -> Contender:
    layers: list[nn.Module] = []
    for depth, (before, after) in enumerate(zip((3, *channels), channels, strict=False)):
        layers += [nn.Conv2d(before, after, 5, padding=2), *[nn.MaxPool2d(2)] * (depth < len(channels) - 1), nn.ReLU()]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear((side // 4) ** 2 * channels[-1], CLASSES))
    model = model.to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 1e-7, momentum=0.9, nesterov=True)
    images, labels = torch.randn(rows, 3, side, side).contiguous(memory_format=layout), torch.randint(CLASSES, (rows,))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return Contender(step)
