"""The dataset readers, on small files in each official layout."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat

from examples.pipeline.data import digits, images
from examples.pipeline.data.domain import DataError
from examples.pipeline.data.tasks import load_task
from examples.pipeline.execution.trainer import Trainer
from examples.pipeline.settings import make_settings

from .files import write_digit_datasets, write_image


def load_small_task(task, data_root, **overrides):
    return load_task(make_settings("paper", task, "erm", image_size=8, **overrides), data_root)


@pytest.mark.parametrize(
    ("task", "directories"),
    [
        ("office31-amazon-webcam", ["office31/amazon/images", "office31/webcam/images"]),
        ("officecaltech-caltech-dslr", ["office_caltech10/caltech", "office_caltech10/dslr"]),
        (
            "officehome-art-real",
            ["OfficeHomeDataset_10072016/Art", "OfficeHomeDataset_10072016/Real World"],
        ),
        ("visda17-synthetic-real", ["visda17/train", "visda17/validation"]),
    ],
)
def test_image_benchmark_loads_from_official_layout(tmp_path, task, directories):
    with pytest.raises(DataError, match=r"<class>/<image>.*https://"):
        load_small_task(task, tmp_path)
    for directory in directories:
        for index in range(10):
            write_image(tmp_path / directory / "ab"[index % 2] / f"{index}.jpg", index % 2 * 255)
        (tmp_path / directory / "image_list.txt").touch()
    loaded_task = load_small_task(task, tmp_path)
    assert loaded_task.class_names == ["a", "b"]
    for domain in (*loaded_task.sources[0], *loaded_task.target):
        assert torch.equal(domain.images[:, 0, 0, 0] > 127, domain.labels == 1)


def test_svhn_and_synth_readers_decode_labels_and_axes(tmp_path):
    write_digit_datasets(tmp_path)
    pixels = np.arange(32 * 32 * 3 * 2).reshape(32, 32, 3, 2).astype("uint8")
    savemat(tmp_path / "train_32x32.mat", {"X": pixels, "y": [[10], [3]]})
    svhn, synth = digits.load_digit_domains(tmp_path, ["svhn", "synth"])
    assert svhn.labels[:2].tolist() == [0, 3]
    assert svhn.images[1, 2, 5, 7] == pixels[5, 7, 2, 1]
    assert synth.images.shape == (80, 3, 32, 32)


def test_mnist_m_and_mnist_are_disjoint(real_digits):
    (full_mnist,) = digits.load_digit_domains(real_digits, ["mnist"])
    for split, indices in (("train", [0, 2, 45_000]), ("test", [1])):
        for index in indices:
            write_image(real_digits / "mnist_m" / f"mnist_m_{split}" / f"{index:08}.png", 9)
        label_lines = "".join(f"{index:08}.png 5\r\n" for index in indices)
        (real_digits / "mnist_m" / f"mnist_m_{split}_labels.txt").write_text(label_lines)
    mnist, mnist_m = digits.load_digit_domains(real_digits, ["mnist", "mnistm"])
    expected_indices = [index for index in range(70_000) if index not in (0, 2, 60_001)]
    assert torch.equal(mnist.labels, full_mnist.labels[expected_indices])
    assert mnist_m.sample_count == 3


def test_rotated_mnist_has_the_published_sizes(real_digits):
    task = load_small_task("rotated-0-45", real_digits)
    assert [domain.sample_count for domain in (*task.sources[0], *task.target)] == [9334, 2333] * 2


def test_image_reader_converts_modes_skips_other_files_and_rejects_corrupt_images(tmp_path):
    grey = Image.fromarray(np.arange(64, dtype="uint8").reshape(8, 8) * 4)
    grey_16_bit = Image.fromarray(np.asarray(grey).astype("uint16") * 257)
    images_by_name = {"a.png": grey.convert("RGB"), "b.PNG": grey, "c.png": grey.convert("RGBA")}
    for name, image in (
        images_by_name | {"d.BMP": grey.convert("P"), "e.tif": grey_16_bit}
    ).items():
        image.save(tmp_path / name)
    for ignored_name in (".DS_Store", "._a.png", "Thumbs.db"):
        (tmp_path / ignored_name).write_bytes(b"no image")
    actual = images.read_image_directory(tmp_path, [], 8).images
    assert torch.equal(actual, torch.from_numpy(np.array(grey)).expand(5, 3, 8, 8))
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    with pytest.raises(DataError, match=r"broken\.jpg"):
        images.read_image_directory(tmp_path, [], 8)


def test_class_fraction_and_rare_class_select_whole_classes(real_digits):
    def load_labels(**overrides):
        task = load_task(make_settings("cpu", "usps-mnist", "erm", **overrides), real_digits)
        return task.sources[0].train.labels, task.target.train.labels

    source, target = load_labels(class_fraction=0.33)
    assert (len(source.unique()), len(target.unique())) == (10, 3)
    for binary, original in zip(load_labels(rare_class=True), load_labels(), strict=True):
        (rare_class,) = original[binary == 1].unique()
        assert torch.equal(binary == 1, original == rare_class)


def write_sensor_files(data_root):
    labels = np.arange(60) % 6
    for directory in ("gas", "har"):
        (data_root / directory).mkdir()
    for index in (1, 2):
        values = np.random.default_rng(index).normal(100 * index, 9, (60, 2, 64))
        table = np.column_stack([labels + 1, values[:, 0]])
        np.savetxt(data_root / f"gas/batch{index}.csv", table, delimiter=",", header="gas")
        arrays = {"samples": values.astype(np.float16), "labels": labels}
        splits = {"train": slice(40), "test": slice(40, None)}
        np.savez(
            data_root / f"har/subject{index}.npz",
            **{
                f"{split}_{name}": array[rows]
                for name, array in arrays.items()
                for split, rows in splits.items()
            },
        )


@pytest.mark.parametrize("family", ["gas", "har"])
def test_sensor_domains_are_standardized_by_the_source(tmp_path, family):
    with pytest.raises(DataError, match=f"{family}/"):
        load_small_task(f"{family}-1-2", tmp_path)
    write_sensor_files(tmp_path)
    task = load_small_task(f"{family}-1-2", tmp_path)
    assert task.sources[0].train.images.mean().abs() < 0.1
    assert task.target.train.images.mean() == pytest.approx(100 / 9, rel=0.1)
    assert task.target.train.labels.bincount().tolist() == [10] * 6


@pytest.mark.parametrize("stream", ["sorted", "unbatched"])
def test_unknown_classes_are_only_in_the_target_and_give_an_auroc(tmp_path, stream):
    write_sensor_files(tmp_path)
    settings = make_settings("cpu", "har-1-2", "mcc", unknown_fraction=0.3, target_stream=stream)
    task = load_task(settings, tmp_path)
    assert len(task.class_names) == task.sources[0].train.labels.max() + 1 == 4
    trainer = Trainer(settings, task, torch.device("cpu"))
    trainer.run_step()
    confidence = trainer.predict_scores(task.target.train).double().softmax(dim=1).amax(dim=1)
    is_known = task.target.train.labels < 4
    expected = 100 * (confidence[is_known, None] > confidence[~is_known]).float().mean()
    assert trainer.evaluate_model()["auroc"] == pytest.approx(expected.item(), abs=0.2)
