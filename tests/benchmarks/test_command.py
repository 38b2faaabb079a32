"""The `uda` command's memory at 5,000 and 50,000 images, and the throughput of `uda predict`."""

import subprocess
import sys

import pytest
import timm
import torch
from PIL import Image

from tests.cli.inputs import write_fit_inputs
from uda_integrations.cli.output import Settings
from uda_integrations.cli.predict import iterate_predictions

from .steps import format_milliseconds

pytestmark = pytest.mark.speed

# A child starts with its parent's peak memory, so the parent has to be small.
MEASURE_CHILD = (
    "import resource, subprocess, sys; subprocess.check_call([sys.executable, *sys.argv[1:]]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def test_fit_memory_is_flat(report_result, tmp_path):
    """A fit ends by predicting the whole target, so this covers both commands."""

    def measure_peak_megabytes(image_count):
        arguments = write_fit_inputs(root := tmp_path / str(image_count))
        paths = list(root.glob("*/*/*.png"))
        for index in range(image_count - len(paths)):
            path = paths[index % len(paths)]
            path.with_stem(f"copy-{index}").hardlink_to(path)
        command = [sys.executable, "-c", MEASURE_CHILD, "-m", "uda_integrations.cli", *arguments]
        return int(subprocess.check_output(command).split()[-1]) / 1024

    small, large = map(measure_peak_megabytes, (5_000, 50_000))
    note = f"{small:.0f} MB and {large:.0f} MB"
    report_result(
        "uda fit: peak memory at 50,000 images over 5,000", large / small, None, 1.1, note
    )


@pytest.mark.parametrize("size", [(160, 160), (1600, 1200)])
def test_predict_throughput(benchmark_interleaved, report_result, tmp_path, size):
    settings, paths = Settings(), [str(tmp_path / f"{index}.jpg") for index in range(32)]
    for path in paths:
        Image.effect_noise((160, 120), 64).convert("RGB").resize(size).save(path)
    model = timm.create_model(settings.model, img_size=settings.image_size).eval()
    model.pretrained_cfg["input_size"] = 3, settings.image_size, settings.image_size
    images = torch.randn(len(paths), *model.pretrained_cfg["input_size"])
    times = benchmark_interleaved(
        predict=lambda: list(iterate_predictions(model, paths, [])),
        bare=torch.inference_mode()(lambda: model(images)),
        rounds=9,
    )
    label = f"uda predict, JPEG of {size[0]} x {size[1]}: throughput over the bare model's"
    report_result(label, times["bare"] / times["predict"], 0.9, note=format_milliseconds(times))
