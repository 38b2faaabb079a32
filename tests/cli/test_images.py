"""The shared image reader, on files and directories as users have them."""

import os

import numpy as np
import pytest
from PIL import Image

from uda_integrations.images import ImageError, list_files, list_images, read_image

GREY = np.arange(48, dtype="uint8").reshape(6, 8) * 5


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("16-bit.pgm", GREY.astype("uint16") * 257),
        ("16-bit.png", GREY.astype("uint16") * 257),
        ("big-endian.tif", (GREY.astype("uint16") * 257).astype(">u2")),
        ("float.tif", GREY.astype("float32") / 255),
    ],
)
def test_wide_pixel_types_are_scaled(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    assert (np.asarray(read_image(tmp_path / name)) == GREY[..., None]).all()


def test_orientation_and_transparency_are_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a", "PNG", exif=exif, transparency=0)
    expected = np.where(GREY == 0, 255, GREY)[..., None]
    assert (np.asarray(read_image(tmp_path / "a")) == expected).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: Image.fromarray(GREY.astype("float32")).save(path, "TIFF"), "0 to 235"),
        (lambda path: path.write_bytes(b"P5 12000 12000 255 "), "120,000,000 pixels"),
        (lambda path: path.write_bytes(b"P5 90000 90000 255 "), "120,000,000 pixels"),
        (lambda path: path.write_bytes(b"P5 8 8 255 abc"), "truncated|large enough"),
        (lambda path: path.write_bytes(b"%!PS-Adobe-3.0 EPSF-3.0"), "format is none of"),
    ],
)
def test_unreadable_file_is_named_with_its_cause(tmp_path, write_file, message):
    write_file(tmp_path / "image.png")
    with pytest.raises(ImageError, match=rf"image\.png.*({message})"):
        read_image(tmp_path / "image.png")


@pytest.mark.parametrize("wrapper", ["", "images"])
def test_listing_follows_links_and_names_what_it_skips(tmp_path, wrapper):
    root = tmp_path / "domain" / wrapper
    for path in (root / "a" / "nested" / "1.jpg", tmp_path / "elsewhere" / "2.jpg"):
        path.parent.mkdir(parents=True)
        path.touch()
    for name in (".DS_Store", "._1.jpg", ".hidden.jpg"):
        (root / "a" / name).touch()
    (root / "b").symlink_to(tmp_path / "elsewhere")
    assert [file.class_name for file in list_images(tmp_path / "domain")] == ["a", "b"]
    (root / "a" / "cycle").symlink_to(root)
    (root / "a" / "broken.jpg").symlink_to(tmp_path / "missing")
    files, skipped = list_files(tmp_path / "domain")
    assert len(files) == 2
    assert [os.path.basename(path) for path, _ in skipped] == [".hidden.jpg", "broken.jpg", "cycle"]
    with pytest.raises(OSError, match=r"broken\.jpg"):
        list_images(tmp_path / "domain")
