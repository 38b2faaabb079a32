"""A training fixture that is parametrized over every regularizer in `udar.__all__`."""

import functools
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import uda_regularizers as udar

CLASS_COUNT = 3
REGULARIZER_CLASSES = [
    cls
    for cls in map(vars(udar).get, udar.__all__)
    if inspect.isclass(cls) and issubclass(cls, udar.Regularizer) and cls is not udar.Regularizer
]
FIRST_ORDER_CLASSES = [cls for cls in REGULARIZER_CLASSES if cls is not udar.GradientPenalty]


def create_first_order_regularizers():
    return [
        udar.KLAlignment(0.1),
        udar.LabelInformationControl(0.1),
        udar.InformationDiscriminator(0.5),
        udar.SpectralPenalty(0.01),
    ]


class TeacherConsistency(udar.Regularizer):
    """Requires the target, augmented and teacher passes of `ForwardRunner`."""

    needs_augmented_view = needs_teacher = True

    def compute(self, batch):
        assert not batch.teacher_logits.requires_grad
        loss = F.cross_entropy(batch.augmented_logits, batch.teacher_logits.softmax(dim=1))
        loss = loss + F.mse_loss(batch.augmented_features, batch.target_features)
        return self.weight * loss, {"consistency": loss}


class RecipeAfterWarmUp(udar.Recommended):
    """The recipe as it is once its warm-up has chosen `mode`."""

    def __init__(self, weight=1.0, mode="full"):
        super().__init__(weight)
        self.mode = mode

    def build(self, model):
        super().build(model)
        self.set_extra_state({"mode": self.mode})


def mirror_images(images):
    """A deterministic `augment`, so that runs with different random states are comparable."""
    return images.flip(-1)


RECIPES = {cls.__name__: lambda cls=cls: [cls(0.1)] for cls in REGULARIZER_CLASSES} | {
    "finite_difference": lambda: [udar.GradientPenalty(0.1, method="finite_difference")],
    "head_penalty": lambda: [udar.GradientPenalty(0.1, scope="head")],
    "first_order": create_first_order_regularizers,
    "recipe_full": lambda: [RecipeAfterWarmUp(0.5)],
    "recipe_head_only": lambda: [
        RecipeAfterWarmUp(0.5, "head_only"),
    ],
    "teacher_and_view": lambda: [TeacherConsistency(0.3)],
    "all_exact": lambda: [
        udar.GradientPenalty(0.1),
        *create_first_order_regularizers(),
        TeacherConsistency(0.3),
    ],
    "all_finite_difference": lambda: [
        *create_first_order_regularizers(),
        TeacherConsistency(0.3),
        udar.GradientPenalty(0.1, method="finite_difference"),
    ],
}

parametrize_recipes = pytest.mark.parametrize("recipe", RECIPES)


def create_network(norm_layer=nn.BatchNorm2d, dropout=0.0):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3),
        norm_layer(4),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(16, 6),
        nn.Tanh(),
        nn.Dropout(dropout),
        nn.Linear(6, CLASS_COUNT),
    )


def create_group_norm(channel_count):
    return nn.GroupNorm(2, channel_count)


def create_batch(seed, batch_size=24):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(batch_size, 2, 4, 4, generator=generator)
    return images, torch.randint(CLASS_COUNT, (batch_size,), generator=generator)


def create_target_batches(batch_size=20):
    return [create_batch(100 + index, batch_size)[0] * 1.5 + 0.5 for index in range(3)]


class Run:
    """A seeded model, its optimizer and an adapter. Equal arguments give identical runs.

    Args:
        recipe: A key of `RECIPES`, or the `regularizers` argument of `attach`.
        model_factory: Returns the model.
        optimizer_factory: Returns the optimizer for the given parameters. None means SGD.
        device_or_dtype: The argument of `model.to`.
        **options: Passed to `attach`.

    Attributes:
        all_modules: The model and the adapter.
        forward: The callable that `compute_task_loss` applies to the images.
    """

    def __init__(
        self,
        recipe,
        model_factory=create_network,
        optimizer_factory=None,
        device_or_dtype=torch.float32,
        **options,
    ):
        torch.manual_seed(0)
        self.model = model_factory().to(device_or_dtype)
        create_optimizer = optimizer_factory or functools.partial(
            torch.optim.SGD, lr=0.05, momentum=0.9
        )
        self.optimizer = create_optimizer(self.model.parameters())
        options = {
            "target": create_target_batches(),
            "total_steps": 8,
            "augment": mirror_images,
        } | options
        regularizers = RECIPES[recipe]() if isinstance(recipe, str) else recipe
        self.uda = udar.attach(self.model, self.optimizer, regularizers=regularizers, **options)
        self.all_modules = nn.ModuleList([self.model, self.uda])
        self.forward = self.model

    def compute_task_loss(self, seed, batch_size=24):
        images, labels = create_batch(seed, batch_size)
        parameter = next(self.model.parameters())
        return F.cross_entropy(self.forward(images.to(parameter)), labels.to(parameter.device))

    def compute_loss(self, seed, batch_size=24):
        return self.uda(self.compute_task_loss(seed, batch_size))

    def train_steps(self, step_count, first_step=0):
        for seed in range(first_step, first_step + step_count):
            loss = self.compute_loss(seed)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return self

    def copy_parameters(self):
        return [parameter.detach().clone() for parameter in self.all_modules.parameters()]

    def copy_state_tensors(self):
        return [
            value.clone()
            for value in self.all_modules.state_dict().values()
            if torch.is_tensor(value)
        ]
