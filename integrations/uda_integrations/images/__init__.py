"""The image reader of the `uda` command, the reference pipeline and DomainBed."""

from .decoding import ImageError, read_image
from .listing import ImageFile, Listing, SkippedFile, list_files, list_images

__all__ = [
    "ImageError",
    "ImageFile",
    "Listing",
    "SkippedFile",
    "list_files",
    "list_images",
    "read_image",
]
