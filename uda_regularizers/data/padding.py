"""Find the padding of a batch from the mask among the model's arguments."""

from torch import Tensor

from .model_call import ModelCall

_MASKS_OF_VALID_POSITIONS = ("attention_mask", "pixel_mask")


def find_valid_mask(call: ModelCall) -> Tensor | None:
    """Return `(batch_size, ...)`, false at padding, or None if `call` has no padding mask."""
    for path, mask in list(call.inputs.items())[1:]:
        name = call.get_keys(path)[-1]
        is_padding_mask = name in ("mask", *_MASKS_OF_VALID_POSITIONS) or "pad" in str(name)
        if is_padding_mask and mask.ndim > 1 and len(mask) == call.batch_size:
            return mask != 0 if name in _MASKS_OF_VALID_POSITIONS else _orient_mask(mask != 0)
    return None


def _orient_mask(mask: Tensor) -> Tensor:
    """Libraries disagree on which value marks padding, so it is read from the data.

    A sample with one value throughout is not padded. Without one, padding comes last.
    """
    rows = mask.flatten(1)
    is_uniform = (rows == rows[:, :1]).all(dim=1)
    votes = (2 * rows[:, 0] - 1) * (1 + len(rows) * is_uniform)
    return mask == (votes.sum() >= 0)
