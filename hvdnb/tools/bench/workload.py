"""What to measure, and what came out."""

from dataclasses import dataclass

RESNET = "resnet50"
MODELS = (RESNET, "wide-conv", "deep-conv", "dense")
PARTS = ("training", "inference", "allreduce")


@dataclass(frozen=True)
class Workload:
    """The model and data to measure."""

    model: str = RESNET
    # Per worker.
    batch_size: int = 64
    image_size: int | None = None
    # For how long to time training, and then inference.
    seconds: float = 10.0
    # Whole passes over real data, in place of `seconds`.
    epochs: int | None = None
    # A folder of TFRecords; without one the data is synthetic.
    data: str | None = None
    weights: str | None = None

    @property
    def image_shape(self) -> tuple[int, int, int]:
        side, channels = (224, 3) if self.model == RESNET else (28, 1)
        return self.image_size or side, self.image_size or side, channels

    @property
    def classes(self) -> int:
        """Of synthetic data."""
        return 1000 if self.model == RESNET else 10

    def too_small(self) -> str:
        return f"--image-size {self.image_size} is too small for {self.model}. Give 32 or more."


@dataclass(frozen=True)
class Speed:
    """How fast training or inference was."""

    images_per_second: float
    step_seconds: float
    steps: int


@dataclass(frozen=True)
class Accuracy:
    """How well the model does on one split."""

    top_1: float
    top_5: float
    split: str


@dataclass(frozen=True)
class Transfer:
    """The time of an allreduce of one size."""

    bytes: int
    seconds: float
    bytes_per_second: float
