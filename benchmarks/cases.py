"""What the benchmarks train, and for how many steps a worker at a turn."""

from typing import NamedTuple


class Case(NamedTuple):
    batch_size: int
    steps: int
    # Else SGD with momentum.
    uses_adam: bool = False


SMALL = {"wide-conv": Case(64, 60), "deep-conv": Case(64, 100), "dense": Case(64, 600)}
REAL = {
    "resnet50": Case(4, 2),
    "transformer": Case(16, 10, True),
    "recommender": Case(256, 60, True),
    "lstm": Case(32, 20, True),
    "unet": Case(1, 10, True),
}
# At 1 Gbit/s, its gradients take about as long to send as to compute.
CASES = SMALL | REAL | {"mlp": Case(512, 8)}
# A prediction's steps are quicker, so it takes this many times more.
PREDICTION_LENGTH = 3

PIPELINES = (
    "image_dataset_from_directory",
    "shuffle,map",
    "map,shuffle",
    "TFRecords",
    "interleave",
)
IMAGES, FOLDER_VARIABLE = 1024, "BENCHMARK_IMAGES"
