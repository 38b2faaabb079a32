"""Studies: the named sets of runs that the tables are computed from."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..settings import Settings, make_settings
from .evaluation import FORWARD_MODES, SITUATIONS, build_recipe_study
from .methods import WANG_MAO_BASELINES, WANG_MAO_METHODS

ROTATED_TASKS = tuple(f"rotated-0-{angle}" for angle in (15, 30, 45, 60, 75))
DIGIT_TASKS = ("mnist-usps", "usps-mnist", "svhn-mnist")
VISDA_TASK = "visda17-synthetic-real"
OFFICE_31_DOMAINS = ("amazon", "dslr", "webcam")
OFFICE_HOME_DOMAINS = ("art", "clipart", "product", "real")
MULTI_SOURCE_METHODS = ("erm", "dann", "mian", "mian-gamma")
_LARGER_RUN_OVERRIDES: dict[str, Any] = {"network": "small_digit", "rows": 128, "steps": 3000}
_FINE_TUNING_OVERRIDES: dict[str, Any] = {"frozen": False, "evaluations": 1}
# The published schedule, at half the length of its 100 epochs of USPS.
_PUBLISHED_SCHEDULE: dict[str, Any] = {
    "steps": 6000,
    "rate": 1e-3,
    "rate_decay": "none",
    "evaluations": 20,
}
# Overrides of the `paper` preset that keep its Gaussian latent and its constant rate.
_CONTROLLED_OVERRIDES: dict[str, Any] = {
    "network": "small_digit",
    "latent": 64,
    "rows": 64,
    "steps": 2500,
    "rate": 3e-3,
    "evaluations": 10,
}
CONTROLLED_ARMS: dict[str, tuple[str, dict[str, Any]]] = {
    "KL": ("kl", {}),
    "KL-GP, λ₁ = 0.01": ("kl-gp", {"penalty_weight": 0.01}),
    "KL-GP, λ₁ = 0.1": ("kl-gp", {}),
    "KL-CL, λ₂ = 0.01": ("kl-cl", {}),
}
# Overrides of the `paper` preset. They keep its strides, latent and batch size.
_NARROW_OVERRIDES: dict[str, Any] = {
    "network": "narrow_digit",
    "epochs": 40,
    "rate": 3e-3,
    "evaluations": 8,
}
# What the released registry of Nguyen et al. gives RotatedMNIST in place of its written values.
_RELEASED_OVERRIDES: dict[str, Any] = {
    "kl_weight": 0.1,
    "kl_source_weight": 0.0,
    "latent": 16,
    "rate": 1e-4,
    "probability_floor": 0.05,
}
TARGET_CONDITIONS = {
    name: SITUATIONS[name]
    for name in ("Equal classes", "A third", "A tenth", "100:1", "Rare class")
}
_OFFICE_31_OVERRIDES: dict[str, Any] = {
    "rows": 32,
    "steps": 5000,
    "rate_decay": "cosine",
    "forward": "auto",
    "evaluations": 5,
}
_NEGLIGIBLE = {"weight_factor": 1e-12}
# The rows of the batch-norm table: a label, a method and its overrides.
BATCH_NORM_ROWS: list[tuple[str, str, dict[str, Any]]] = [
    ("Source only", "erm", {}),
    ("Weight 1e-12, auto", "coral", _NEGLIGIBLE),
    *(
        (f"Weight 1e-12, {name}", "coral", _NEGLIGIBLE | FORWARD_MODES[name])
        for name in ("joint", "target")
    ),
    *(
        (f"{method}, {name}", method, overrides)
        for method in ("mcc", "kl-default", "dann")
        for name, overrides in FORWARD_MODES.items()
    ),
]

Seeds = Sequence[int]
Study = Callable[[str, Seeds], list[Settings]]


def build_grid(
    preset: str, tasks: Iterable[str], methods: Iterable[str], seeds: Seeds, **overrides: Any
) -> list[Settings]:
    combinations = itertools.product(seeds, tasks, methods)
    return [
        make_settings(preset, task, method, seed, **overrides)
        for seed, task, method in combinations
    ]


def list_pair_tasks(family: str, domains: Sequence[str]) -> list[str]:
    return [f"{family}-{source}-{target}" for source, target in itertools.permutations(domains, 2)]


def list_leave_one_out_tasks(prefix: str, domains: Sequence[str]) -> list[str]:
    return [
        f"{prefix}{'+'.join(name for name in domains if name != target)}-{target}"
        for target in domains
    ]


def list_single_source_tasks(task: str) -> list[str]:
    *family, sources, target = task.split("-")
    return ["-".join([*family, source, target]) for source in sources.split("+")]


def build_wang_mao_study(preset: str, seeds: Seeds) -> list[Settings]:
    """Return the runs of tables 1, 2 and 4."""
    tasks = (*ROTATED_TASKS, *DIGIT_TASKS, *([VISDA_TASK] if preset == "paper" else []))
    runs = build_grid(preset, tasks, (*WANG_MAO_METHODS, "recommended"), seeds)
    baseline_seeds = seeds if preset == "paper" else seeds[:1]
    return runs + build_grid(preset, tasks, WANG_MAO_BASELINES, baseline_seeds)


def build_ablation_study(preset: str, seeds: Seeds) -> list[Settings]:
    """Return the runs of table 3, and of the penalty at other scopes, precisions and lengths."""
    tasks = ("rotated-0-60", "svhn-mnist")
    runs = build_grid(preset, tasks, ["kl", "kl-gp"], seeds)
    for weight in (0.1, 0.3, 0.5):
        runs += build_grid(preset, tasks, ["kl-gp"], seeds, penalty_weight=weight)
    return runs + (build_penalty_conditions_study(preset, seeds) if preset == "cpu" else [])


def build_penalty_conditions_study(preset: str, seeds: Seeds) -> list[Settings]:
    """Return runs of the penalty alone, on the task where the paper reports its largest gain."""
    tasks, published_weight = ["usps-mnist"], {"penalty_weight": 0.1}
    runs = build_grid(preset, tasks, ["erm", "erm-gp"], seeds)
    for weight in (0.1, 0.5):
        runs += build_grid(preset, tasks, ["erm-gp"], seeds, penalty_weight=weight)
    for overrides in (
        {"penalty_scope": "head"},
        {"bf16": False},
    ):
        runs += build_grid(preset, tasks, ["erm-gp"], seeds[:1], **published_weight, **overrides)
    runs += build_grid(preset, tasks, ["erm"], seeds, **_PUBLISHED_SCHEDULE)
    return runs + build_grid(
        preset, tasks, ["erm-gp"], seeds, **published_weight, **_PUBLISHED_SCHEDULE
    )


def build_hard_angles_study(preset: str, seeds: Seeds) -> list[Settings]:
    """Return KL runs at 60 degrees that vary the latent, the batch size and the network."""
    wide_latent, large_batch = {"probabilistic": True, "latent": 256}, {"rows": 256}
    return [
        settings
        for overrides in (
            {},
            wide_latent,
            large_batch,
            wide_latent | large_batch,
            _LARGER_RUN_OVERRIDES,
        )
        for settings in build_grid(preset, ["rotated-0-60"], ["kl"], seeds, **overrides)
    ]


def build_narrow_study(_preset: str, seeds: Seeds) -> list[Settings]:
    """Return the cheapest runs known to approximate tables 1 and 2. `_preset` is ignored."""
    tasks = (*ROTATED_TASKS, *DIGIT_TASKS[:2])
    return build_grid("paper", tasks, ("kl", "kl-gp", "kl-cl"), seeds, **_NARROW_OVERRIDES)


def build_released_study(_preset: str, seeds: Seeds) -> list[Settings]:
    """Return table 1's KL rows as the released code would run them. `_preset` is ignored."""
    methods = ("kl", "kl-gp", "kl-cl")
    return build_grid("paper", ROTATED_TASKS, methods, seeds, **_RELEASED_OVERRIDES)


def build_controlled_study(preset: str, seeds: Seeds) -> list[Settings]:
    """Return runs at 60 degrees whose arms share each seed's weights, batches and noise."""
    overrides = _CONTROLLED_OVERRIDES if preset == "cpu" else {}
    return [
        make_settings("paper", "rotated-0-60", method, seed, **overrides | arm_overrides)
        for seed in seeds
        for method, arm_overrides in CONTROLLED_ARMS.values()
    ]


def build_headline_study(preset: str, seeds: Seeds) -> list[Settings]:
    """Return runs of twice the preset's steps. KL's also double the channels and batch size."""
    runs = build_grid(preset, ["rotated-0+15+30-60"], ["mian", "erm"], seeds, steps=3000)
    return runs + build_grid(
        preset, ["rotated-0-45", "usps-mnist"], ["kl", "erm"], seeds, **_LARGER_RUN_OVERRIDES
    )


def build_target_data_study(preset: str, seeds: Seeds) -> list[Settings]:
    """Return the runs of figure 3b, on USPS to MNIST."""
    fractions = (0.002, 0.02, 0.2, 1.0)
    return [
        settings
        for fraction in fractions
        for settings in build_grid(preset, ["usps-mnist"], ["kl"], seeds, target_fraction=fraction)
    ]


def build_park_lee_study(preset: str, seeds: Seeds) -> list[Settings]:
    """Return MIAN runs and their baselines: pooled sources, pooled DANN and single sources."""
    office_tasks = list_leave_one_out_tasks("office31-", OFFICE_31_DOMAINS)
    if preset == "paper":
        tasks = list_leave_one_out_tasks("", ("mnist", "mnistm", "usps", "svhn", "synth"))
        tasks += office_tasks + list_leave_one_out_tasks("officehome-", OFFICE_HOME_DOMAINS)
        return _build_multi_and_single_source_runs(preset, tasks, seeds)
    digit_tasks = list_leave_one_out_tasks("", ("mnist", "usps", "mnistm"))
    return (
        build_grid(preset, ["rotated-0+15+30-60"], MULTI_SOURCE_METHODS, seeds)
        + _build_multi_and_single_source_runs(preset, digit_tasks, seeds)
        + _build_multi_and_single_source_runs(preset, office_tasks, seeds)
    )


def _build_multi_and_single_source_runs(
    preset: str, tasks: list[str], seeds: Seeds
) -> list[Settings]:
    runs = build_grid(preset, tasks, MULTI_SOURCE_METHODS, seeds)
    pooled_runs = [settings for settings in runs if settings.method == "erm"]
    return runs + [
        dataclasses.replace(settings, task=task)
        for settings in pooled_runs
        for task in list_single_source_tasks(settings.task)
    ]


def build_estimator_study(preset: str, seeds: Seeds) -> list[Settings]:
    """Return runs of both KL estimators on frozen features, whose batches lack many classes."""
    tasks = list_pair_tasks("office31", OFFICE_31_DOMAINS)
    return build_grid(preset, tasks, ("erm", "kl", "kl-default"), seeds)


def build_office_31_study(_preset: str, seeds: Seeds) -> list[Settings]:
    """Return runs that fine-tune `resnet50.tv_in1k` at 224 px, for a GPU. `_preset` is ignored."""
    tasks = list_pair_tasks("office31", OFFICE_31_DOMAINS)
    return build_grid("paper", tasks, ("erm", "mcc", "recommended"), seeds, **_OFFICE_31_OVERRIDES)


def build_batch_norm_cell(
    preset: str, seeds: Seeds, method: str, overrides: dict[str, Any]
) -> list[Settings]:
    """Return runs on frozen features under a head with trainable weights before a batch norm."""
    tasks = ("office31-amazon-webcam", "office31-webcam-amazon", "office31-dslr-amazon")
    head = {"frozen_hidden_size": 128, "evaluations": 1}
    return build_grid(preset, tasks, [method], seeds, **head | overrides)


def build_batch_norm_fine_tuning_study(preset: str, seeds: Seeds) -> list[Settings]:
    """Return fine-tuning runs: source only, and MCC with source and with target statistics."""
    tasks, overrides = ["office31-amazon-webcam"], _FINE_TUNING_OVERRIDES
    erm, mcc = build_grid(preset, tasks, ["erm", "mcc"], seeds[:1], **overrides)
    return [erm, dataclasses.replace(mcc, batch_norm="source"), mcc]


def build_batch_norm_study(preset: str, seeds: Seeds) -> list[Settings]:
    return build_batch_norm_fine_tuning_study(preset, seeds) + [
        settings
        for _, method, overrides in BATCH_NORM_ROWS
        for condition in TARGET_CONDITIONS.values()
        for settings in build_batch_norm_cell(preset, seeds, method, overrides | condition)
    ]


STUDIES: dict[str, Study] = {
    "wang-mao": lambda *arguments: (
        build_wang_mao_study(*arguments)
        + build_ablation_study(*arguments)
        + build_target_data_study(*arguments)
    ),
    "headline": build_headline_study,
    "ablation": build_ablation_study,
    "hard-angles": build_hard_angles_study,
    "controlled": build_controlled_study,
    "released": build_released_study,
    "narrow": build_narrow_study,
    "park-lee": build_park_lee_study,
    "recipe": build_recipe_study,
    "estimators": build_estimator_study,
    "office-31": build_office_31_study,
    "batch-norm": build_batch_norm_study,
}
