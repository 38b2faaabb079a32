"""Writers of small synthetic datasets in the official layouts."""

import numpy as np
from PIL import Image
from scipy.io import savemat


def write_image(path, brightness):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (12, 9), (brightness,) * 3).save(path)


def write_digit_datasets(data_root, sample_count=40):
    """Write SVHN and SynthDigits files in which image brightness encodes the label."""
    (data_root / "SynthDigits").mkdir(parents=True)
    generator, labels = np.random.default_rng(0), np.arange(sample_count) % 10
    for name in ("train", "test", "SynthDigits/synth_train", "SynthDigits/synth_test"):
        pixels = (generator.integers(0, 50, (32, 32, 3, sample_count)) + 20 * labels).astype(
            "uint8"
        )
        savemat(data_root / f"{name}_32x32.mat", {"X": pixels, "y": labels[:, None]})
    return data_root
