"""Accuracies from tables 1 to 4 of Wang and Mao 2023, which select checkpoints by target labels.

They credit the ERM, DANN, MMD, CORAL, WD and KL rows to Nguyen et al. 2022.
"""

from ..experiments.studies import DIGIT_TASKS, ROTATED_TASKS, VISDA_TASK

_ACCURACY_ROWS = {
    "erm": (97.5, 84.1, 53.9, 34.2, 22.3, 73.1, 54.8, 65.9, 39.1),
    "dann": (97.3, 90.6, 68.7, 30.8, 19.0, 90.7, 91.2, 71.1, 57.7),
    "mmd": (97.5, 95.3, 73.6, 44.2, 32.1, 91.8, 94.4, 82.8, 62.8),
    "coral": (97.1, 82.3, 56.0, 30.8, 27.1, 88.0, 83.3, 69.3, 39.5),
    "wd": (96.7, 93.1, 64.1, 41.4, 27.6, 88.2, 60.2, 68.4, 38.9),
    "kl": (97.8, 97.1, 93.4, 75.5, 68.1, 98.2, 97.3, 92.5, 70.6),
    "erm-gp": (97.5, 86.2, 62.0, 34.8, 26.1, 91.3, 72.7, 68.4),
    "erm-cl": (97.3, 84.1, 56.9, 34.2, 25.5, 88.9, 71.2, 73.5),
    "kl-gp": (98.2, 96.9, 95.0, 88.0, 78.1, 98.8, 97.8, 93.8, 71.9),
    "kl-cl": (98.4, 97.3, 95.6, 83.0, 73.6, 98.9, 97.7, 93.0, 71.3),
}

ACCURACY = {
    method: dict(zip((*ROTATED_TASKS, *DIGIT_TASKS, VISDA_TASK), row, strict=False))
    for method, row in _ACCURACY_ROWS.items()
}

PENALTY_ABLATION = {
    "rotated-0-60": {0.0: 75.5, 0.1: 88.0, 0.3: 82.8, 0.5: 80.1},
    "svhn-mnist": {0.0: 92.5, 0.1: 93.6, 0.3: 93.8, 0.5: 93.1},
}
