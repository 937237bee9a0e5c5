"""The ways to train a model. Each module has a function `train(model, recipe, plan)`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Interface:
    """The path of a `train` function, which is imported on first use, and its process count."""

    train_path: str
    process_count: int = 1


INTERFACES = {
    "loop": Interface(f"{__name__}.loop:train"),
    "trainer": Interface(f"{__name__}.trainer:train"),
    "lightning": Interface(f"{__name__}.lightning:train"),
    "fsdp2": Interface(f"{__name__}.fsdp2:train", process_count=2),
}
