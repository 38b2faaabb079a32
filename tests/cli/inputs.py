"""Small image directories and a small timm model."""

import csv

import numpy as np
import timm
import torch
from PIL import Image

COLOURS = {"=1+1": (200, 30, 30), "Möbel <b>": (30, 200, 30), "mug": (30, 30, 200)}


def write_images(directory, colour, count=12, seed=0):
    directory.mkdir(parents=True)
    generator = np.random.default_rng([seed, *colour])
    for index in range(count):
        pixels = np.array(colour) + generator.integers(-25, 25, (24, 32, 3))
        Image.fromarray(pixels.astype("uint8")).save(directory / f"{index}.png")


def write_fit_inputs(root):
    """Return the arguments of `uda fit`, whose last one is the output directory."""
    for name, colour in COLOURS.items():
        write_images(root / "source" / name, colour)
        write_images(root / "target" / name.replace("mug", "Mug"), colour, seed=1)
    torch.manual_seed(0)
    model = timm.create_model("test_vit")
    timm.models.save_for_hf(model, root / "pretrained", safe_serialization=True)
    flags = {
        "source": root / "source",
        "target": root / "target",
        "model": f"local-dir:{root / 'pretrained'}",
        "image-size": 32,
        "batch-size": 8,
        "steps": 15,
        "output": root / "output",
    }
    return ["fit", *(text for name, value in flags.items() for text in (f"--{name}", str(value)))]


def read_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
