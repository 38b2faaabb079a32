"""The runs that evaluate the default recipe: suites of data and models, in several situations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..settings import Settings, make_settings

type Overrides = dict[str, Any]

EQUAL_CLASSES, NO_SHIFT, UNKNOWN_CLASSES = "Equal classes", "No shift", "Unknown classes"
SITUATIONS: dict[str, Overrides] = {
    EQUAL_CLASSES: {},
    NO_SHIFT: {},
    "A third": {"class_fraction": 0.33},
    "A tenth": {"class_fraction": 0.1},
    "100:1": {"imbalance": 100.0},
    "Rare class": {"rare_class": True},
    UNKNOWN_CLASSES: {"unknown_fraction": 0.3},
    "Sorted": {"target_stream": "sorted"},
    "Batch size 1": {"target_stream": "unbatched"},
}
CLASS_SITUATIONS = tuple(name for name in SITUATIONS if "target_stream" not in SITUATIONS[name])
FORWARD_MODES: dict[str, Overrides] = {
    "joint": {"forward": "joint"},
    "source": {"forward": "auto", "batch_norm": "source"},
    "target": {"forward": "auto", "batch_norm": "target"},
}
_ALL_BASELINES = ("mcc", "kl-default", "dann", "im")


@dataclass(frozen=True)
class Suite:
    """One model on some pairs of domains of one data set.

    Attributes:
        is_held_out: Whether no default was chosen on these pairs.
        baselines: The single methods, which run with equal classes.
        is_paired: Whether source only trains on the same source batches as the other methods.
        modes: The baselines' forward modes. Empty means the preset's. A joint batch is left out,
            as it is the worst mode in the batch-norm study, which lacks IM.
    """

    name: str
    group: str
    tasks: Sequence[str]
    is_held_out: bool = False
    overrides: Overrides = field(default_factory=dict)
    situations: Sequence[str] = CLASS_SITUATIONS
    baselines: Sequence[str] = _ALL_BASELINES
    is_paired: bool = True
    modes: Sequence[str] = ("source", "target")

    def list_tasks(self, situation: str) -> list[str]:
        """No shift splits the first pair's source in two. The streams use the first pair too."""
        if situation == NO_SHIFT:
            *family, source, _ = self.tasks[0].split("-")
            return ["-".join([*family, source, source])]
        return list(self.tasks[:1] if "target_stream" in SITUATIONS[situation] else self.tasks)

    def build_cases(
        self, situation: str, method: str, seeds: Sequence[int], mode: str | None = None
    ) -> list[Settings]:
        overrides = {**self.overrides, **SITUATIONS[situation], **FORWARD_MODES.get(mode or "", {})}
        if method == "erm":
            overrides |= {"target_stream": "", "paired": self.is_paired}
        return [
            make_settings("cpu", task, method, seed, **overrides)
            for seed in seeds
            for task in self.list_tasks(situation)
        ]

    def list_baselines(self) -> list[tuple[str, str | None]]:
        """Return each single method with each of its forward modes."""
        modes: Sequence[str | None] = self.modes or [None]
        return [(method, mode) for method in self.baselines for mode in modes]

    def list_candidates(self, situation: str) -> list[tuple[str, str | None]]:
        """Return the methods and modes among whose checkpoints the label-free score chooses."""
        baselines = self.list_baselines() if situation == EQUAL_CLASSES else [("mcc", None)]
        return [("recommended", None), ("erm", None), *baselines]


def _list_tasks(family: str, *pairs: str) -> list[str]:
    return [f"{family}-{pair}" for pair in pairs]


_SCRATCH, _FROZEN, _TUNED = GROUPS = "From scratch", "Frozen", "Fine-tuned"
_DIGITS = (
    *_list_tasks("rotated", "0-30", "0-45", "0-60"),
    "mnist-usps",
    "usps-mnist",
    "mnist-mnistm",
)
_OFFICE_31 = _list_tasks("office31", "amazon-webcam", "webcam-amazon", "webcam-dslr")
_LINEAR: Overrides = {"evaluations": 3}
_HIDDEN: Overrides = _LINEAR | {"frozen_hidden_size": 128}
_FINE_TUNING: Overrides = {
    "frozen": False,
    "rows": 16,
    "steps": 100,
    "evaluations": 1,
    "bf16": False,
}
_VIT: Overrides = {
    "network": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "backbone_rate_factor": 0.01,
}
SUITES = (
    # The digit network has no batch norm, so all forward modes are equivalent.
    Suite(
        "Digits",
        _SCRATCH,
        _DIGITS,
        situations=[EQUAL_CLASSES],
        baselines=("mcc", "kl", "dann", "im"),
        is_paired=False,
        modes=(),
    ),
    Suite(
        "Digits, short runs",
        _SCRATCH,
        ["usps-mnist"],
        overrides={"steps": 600, "rows": 32, "evaluations": 1, "bf16": False},
        situations=["A third", "A tenth", "100:1", "Rare class", UNKNOWN_CLASSES],
        baselines=(),
    ),
    Suite("Gas", _SCRATCH, _list_tasks("gas", "6-4", "6-2", "2-6", "2-3")),
    Suite("HAR", _SCRATCH, _list_tasks("har", "6-23", "9-18")),
    Suite(
        "HAR",
        _SCRATCH,
        _list_tasks("har", "2-11", "7-13", "12-16"),
        True,
        situations=list(SITUATIONS),
    ),
    Suite("Office-31, linear", _FROZEN, _OFFICE_31, overrides=_LINEAR),
    Suite(
        "Office-31, hidden layer",
        _FROZEN,
        _OFFICE_31,
        overrides=_HIDDEN,
        situations=list(SITUATIONS),
    ),
    Suite(
        "Office-Caltech, linear",
        _FROZEN,
        _list_tasks("officecaltech", "amazon-caltech", "dslr-amazon", "caltech-dslr"),
        overrides=_LINEAR | {"network": "resnet50.a1_in1k"},
    ),
    Suite(
        "Office-Caltech, hidden layer",
        _FROZEN,
        _list_tasks("officecaltech", "amazon-webcam", "dslr-caltech", "amazon-dslr"),
        True,
        _HIDDEN,
    ),
    Suite(
        "Office-Caltech, ResNet-18",
        _TUNED,
        ["officecaltech-amazon-caltech"],
        overrides=_FINE_TUNING | {"backbone_rate_factor": 0.1},
        situations=[EQUAL_CLASSES, "A third"],
        baselines=["mcc"],
        modes=(),
    ),
    Suite(
        "Office-Caltech, ViT-Ti",
        _TUNED,
        ["officecaltech-amazon-caltech"],
        overrides=_FINE_TUNING | _VIT,
        situations=[EQUAL_CLASSES],
        baselines=["mcc"],
        modes=(),
    ),
)


def iterate_selection_groups(seed: int) -> Iterator[tuple[Suite, str, list[Settings]]]:
    """Yield the candidate runs of each task and situation, the recipe's first."""
    for suite in SUITES:
        for situation in CLASS_SITUATIONS if NO_SHIFT in suite.situations else ():
            runs = [
                suite.build_cases(situation, method, [seed], mode)
                for method, mode in suite.list_candidates(situation)
            ]
            yield from ((suite, situation, list(cases)) for cases in zip(*runs, strict=True))


def build_recipe_study(_preset: str, seeds: Sequence[int]) -> list[Settings]:
    """Return all runs of the evaluation. `_preset` is ignored."""
    runs = [case for *_, cases in iterate_selection_groups(seeds[0]) for case in cases]
    for suite in SUITES:
        for situation in suite.situations:
            for method in ("erm", "recommended"):
                runs += suite.build_cases(situation, method, seeds)
        for method, mode in suite.list_baselines():
            runs += suite.build_cases(EQUAL_CLASSES, method, seeds, mode)
    return list(dict.fromkeys(runs))
