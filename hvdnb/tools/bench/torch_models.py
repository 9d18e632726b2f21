"""The benchmarks' models and their step in plain PyTorch, so that `torchrun` can use them too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hvdnb.tools.bench.workload import RESNET, Workload


def build(workload: Workload) -> Any:
    """The layers of `models.build`."""
    torch.manual_seed(0)
    body = nn.Sequential(*_body(workload.model, channels=workload.image_shape[2]))
    with torch.no_grad():  # This gives the lazy layers their sizes.
        width = body.eval()(random_batch(workload, 1)[0]).shape[1]
    return body.append(nn.Linear(width, workload.classes)).train()


def _body(name: str, channels: int) -> list[Any]:
    if name == RESNET:
        return _resnet_50(channels)
    if name == "dense":
        return [nn.Flatten(), nn.LazyLinear(256), nn.ReLU()]
    first = [nn.Conv2d(channels, 32, 3), nn.ReLU()]
    if name == "wide-conv":
        return [*first, nn.Flatten(), nn.LazyLinear(128), nn.ReLU()]
    second = [nn.Conv2d(32, 64, 3), nn.ReLU()]
    return [*first, nn.MaxPool2d(2), *second, nn.MaxPool2d(2), nn.Flatten()]


def _normalised_convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Any:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            _normalised_convolution(inputs, width, 1, stride),
            nn.ReLU(),
            _normalised_convolution(width, width, 3),
            nn.ReLU(),
            _normalised_convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity()
        if inputs != 4 * width:
            self.shortcut = _normalised_convolution(inputs, 4 * width, 1, stride)

    def forward(self, images: Any) -> Any:
        return torch.relu(self.main(images) + self.shortcut(images))


def _resnet_50(channels: int) -> list[Any]:
    layers = [_normalised_convolution(channels, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        layers.append(_Bottleneck(inputs, width, stride))
        inputs = 4 * width
        layers += [_Bottleneck(inputs, width, 1) for _ in range(blocks - 1)]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def random_batch(workload: Workload, rows: int, device: str = "cpu") -> tuple[Any, Any]:
    height, width, channels = workload.image_shape
    images = torch.rand(rows, channels, height, width, device=device)
    return images, torch.randint(workload.classes, [rows], device=device)


def training_step(model: Any, images: Any, labels: Any) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step
