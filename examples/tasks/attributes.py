"""Multi-label and binary attributes of digits: python -m examples.tasks.attributes"""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from .digits import create_network, load_digits
from .training import Problem, compute_macro_f1, create_loader, predict, run_example

ATTRIBUTES = {
    "even": (0, 2, 4, 6, 8),
    "large": (5, 6, 7, 8, 9),
    "prime": (2, 3, 5, 7),
    "loop": (0, 6, 8, 9),
    "straight": (1, 4, 7),
    "three": (3,),
    "five": (5,),
}


def create_problem(
    data: Path,
    source: str,
    target: str,
    attributes: Sequence[str] = tuple(ATTRIBUTES),
    target_digits: Sequence[int] = range(10),
) -> Problem:
    """One attribute makes the task binary. Fewer `target_digits` add a label shift."""

    def get_attributes(digits: Tensor) -> Tensor:
        return torch.stack([torch.isin(digits, torch.tensor(ATTRIBUTES[x])) for x in attributes], 1)

    (source_images, source_digits), (images, digits) = load_digits(data, source, target)
    keep_mask = torch.isin(digits, torch.tensor(target_digits))
    images, labels = images[keep_mask], get_attributes(digits[keep_mask])
    model = create_network(images.shape[1], len(attributes))
    return Problem(
        model,
        source=create_loader([source_images, get_attributes(source_digits).float()], 64),
        target=create_loader([images], 64),
        compute_loss=lambda batch: F.binary_cross_entropy_with_logits(model(batch[0]), batch[1]),
        measure=lambda: compute_macro_f1(predict(model, images) > 0, labels),
        step_count=400,
        learning_rate=3e-3,
    )


if __name__ == "__main__":
    run_example(create_problem, "usps", "mnist", "macro-F1")
