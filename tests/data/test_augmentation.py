import pytest
import torch

from tests.helpers import measure_cosine, measure_error
from uda_regularizers.data.augmentation import augment_inputs, perturb_batch
from uda_regularizers.data.model_call import ModelCall


@pytest.mark.parametrize("shape", [(8, 3, 20, 31), (8, 1, 5, 5), (8, 9, 40), (8, 12)])
def test_default_view_is_a_correlated_perturbation_at_any_input_scale(shape):
    inputs = torch.randn(shape).cumsum(-1).cumsum(-2) + 3 * torch.randn(
        shape[0], *[1] * (len(shape) - 1)
    )
    views = []
    for scale, offset in ((1, 0), (100, 50)):
        torch.manual_seed(1)
        views.append((perturb_batch(scale * inputs + offset) - offset) / scale)
    assert measure_error(*views) < 1e-4
    assert 0.7 < measure_cosine([views[0]], [inputs]) < 0.999


def test_default_view_masks_tokens_except_the_first_and_preserves_padding():
    mask = torch.ones(50, 10, dtype=torch.long).tril(3)
    view = perturb_batch({"input_ids": mask + 5, "attention_mask": mask})
    assert torch.equal(view["input_ids"], mask + 5)
    assert view["attention_mask"][:, 0].all()
    assert (view["attention_mask"] <= mask).all()
    assert view["attention_mask"].sum() < mask.sum()
    assert perturb_batch(mask) is mask


def test_byte_images_with_trailing_channels_are_perturbed_as_images():
    images, views = torch.randint(256, (4, 3, 12, 12), dtype=torch.uint8), []
    for inputs in (images.float(), images.movedim(1, 3)):
        torch.manual_seed(1)
        views.append(perturb_batch(inputs))
    assert views[1].dtype == torch.uint8
    assert (views[1].movedim(3, 1) - views[0].clamp(0, 255)).abs().max() < 0.51


@pytest.mark.parametrize("is_positional", [True, False])
def test_augment_receives_the_structure_of_the_call_and_cannot_modify_it(is_positional):
    values, mask = torch.ones(3, 2), torch.zeros(3, 2)
    call = (
        ModelCall((values, mask), {}) if is_positional else ModelCall((), {"x": values, "m": mask})
    )

    def double_in_place(batch):
        batch[0 if is_positional else "x"].mul_(2)
        return batch

    view = augment_inputs(double_in_place, call, call.inputs)
    assert [tensor.sum().item() for tensor in (*view.values(), values)] == [12, 0, 6]
