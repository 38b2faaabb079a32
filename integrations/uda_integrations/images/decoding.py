"""Decode an image file to the RGB pixels that a viewer shows."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

MAX_PIXEL_COUNT = 120_000_000
# Raster formats that Pillow decodes itself. EPS, for example, would start Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "PCX", "TGA")
_SIZE_ERROR = f"it has more than the limit of {MAX_PIXEL_COUNT:,} pixels"


class ImageError(OSError):
    """A file cannot be read as an image.

    Attributes:
        cause: The reason, without the file's name.
    """

    def __init__(self, path: str | Path, cause: str) -> None:
        super().__init__(f"Cannot read the image {os.fspath(path)!r}: {cause}.")
        self.cause = cause


def read_image(path: str | Path, min_size: int | None = None) -> Image.Image:
    """Return the upright 8-bit RGB image, with white behind its transparent parts.

    Args:
        path: The file. Its content determines the format.
        min_size: If given, a large JPEG is decoded faster, at no less than twice this size.

    Raises:
        ImageError: If the file is damaged or too large, or has an unknown format or value range.
    """
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXEL_COUNT:
                raise Image.DecompressionBombError
            if min_size is not None:
                image.draft(None, (2 * min_size, 2 * min_size))
            return _convert_to_rgb(ImageOps.exif_transpose(image))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(path, _SIZE_ERROR) from None
    except Image.UnidentifiedImageError:
        raise ImageError(path, f"its format is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged data.
        raise ImageError(path, getattr(error, "strerror", None) or str(error)) from error


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these modes to 0-255.
        values, maximum = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= maximum:
            raise ValueError(
                f"its {values.dtype} values, {values.min():g} to {values.max():g}, are outside "
                f"0 to {maximum}"
            )
        image = Image.fromarray((values * (255 / maximum)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
