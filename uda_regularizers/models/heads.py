"""Find a model's classifier layers, and read their inputs and outputs as matrices."""

from collections.abc import Iterable, Sequence
from typing import cast

from torch import Tensor, nn

from ..validation import describe_value

Head = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
HeadSpec = nn.Module | str | Sequence[nn.Module | str]

# The attributes under which torchvision and Hugging Face models keep their classifier.
_CLASSIFIER_ATTRIBUTES = ("fc", "classifier", "heads", "head", "segmentation_head")
_ORIGINAL = "original_module"


def find_heads(model: nn.Module, head: HeadSpec | None = None) -> list[Head]:
    """Return the linear or convolutional layers that produce the logits."""
    if head is None:
        heads = _get_output_layers(_find_classifier(model))
        if not heads:
            last_layer = list(model.modules())[-1]
            raise ValueError(
                "No classifier head was found. Expected a timm or torchvision classifier, or a "
                f"model that ends in a Linear, got a {type(model).__name__} whose last layer is "
                f"{describe_value(last_layer)}. Pass head=, the module or its dotted name."
            )
    else:
        specs = head if isinstance(head, list | tuple) else [head]
        heads = _get_output_layers([_resolve_spec(model, spec) for spec in specs])
        if not heads:
            raise ValueError(
                f"Expected head to be or to contain a Linear or a convolution, got {head!r}."
            )
    if any(nn.parameter.is_lazy(layer.weight) for layer in heads):
        raise ValueError(
            "Expected a head of known size, got a lazy one. Run the model once before attach."
        )
    if len({get_out_features(layer) for layer in heads}) > 1:
        raise ValueError(
            f"Expected heads with the same number of outputs, got {heads}. Name one as head=."
        )
    return heads


def get_in_features(head: Head) -> int:
    return head.weight.shape[1]


def get_out_features(head: Head) -> int:
    return head.weight.shape[0]


def get_spatial_shape(head: Head, tensor: Tensor) -> tuple[int, ...]:
    """Return the dimensions of a head's input or output besides the batch and the channels."""
    return tuple(tensor.shape[1:-1] if _is_linear(head) else tensor.shape[2:])


def flatten_positions(head: Head, tensor: Tensor) -> Tensor:
    """Return a head's input or output as `(batch_size, positions, channels)`."""
    if tensor.ndim == 2:
        return tensor[:, None]
    return tensor.flatten(1, -2) if _is_linear(head) else tensor.flatten(2).mT


def broadcast_to_output(head: Head, matrix: Tensor, ndim: int) -> Tensor:
    """Reshape `(batch_size, channels)` to broadcast over an output with `ndim` dimensions."""
    ones = [1] * (ndim - 2)
    batch_size, channel_count = matrix.shape
    if _is_linear(head):
        return matrix.view(batch_size, *ones, channel_count)
    return matrix.view(batch_size, channel_count, *ones)


def get_running_modules(module: nn.Module) -> list[nn.Module]:
    """Return the trainable copies that a peft `modules_to_save` wrapper calls, or else `module`."""
    copies = dict(module.named_children()).get("modules_to_save")
    if not isinstance(copies, nn.ModuleDict):
        return [module]
    names = cast(list[str], module.active_adapters)
    return [copies[name] for name in names if name in copies] or [module.get_submodule(_ORIGINAL)]


def _is_linear(head: Head) -> bool:
    return head.weight.ndim == 2


def _resolve_spec(model: nn.Module, spec: object) -> nn.Module:
    if isinstance(spec, str):
        try:
            return model.get_submodule(spec)
        except AttributeError:
            names = [name for name, layer in model.named_modules() if isinstance(layer, Head)]
            raise ValueError(
                f"Expected head to name a module of the model, got {spec!r}. "
                f"Its last linear and convolutional layers are {names[-3:]}."
            ) from None
    if not isinstance(spec, nn.Module):
        raise TypeError(
            f"Expected head to be a module or a dotted name, got {describe_value(spec)}."
        )
    if spec not in model.modules():
        raise ValueError(
            f"Expected head to be a submodule of the model, got {describe_value(spec)} outside it. "
            "Attach a module that holds both, such as nn.Sequential(model, head)."
        )
    return spec


def _find_classifier(model: nn.Module) -> object:
    if _is_head(model) or get_running_modules(model) != [model]:
        return model
    get_classifier = getattr(model, "get_classifier", None)
    if callable(get_classifier):
        return get_classifier()
    # Some segmentation models of Transformers end in an auxiliary head.
    if isinstance(decode_head := getattr(model, "decode_head", None), nn.Module):
        return _find_classifier(decode_head)
    if not isinstance(model, nn.Sequential):
        for name in _CLASSIFIER_ATTRIBUTES:
            if _get_output_layers(getattr(model, name, None)):
                return getattr(model, name)
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    return _find_classifier(children[-1]) if children else None


def _get_output_layers(classifier: object) -> list[Head]:
    """Return the output layers of a layer, a stack, or several of either in parallel."""
    if _is_head(classifier):
        return [cast(Head, classifier)]
    if isinstance(classifier, list | tuple | nn.ModuleList):
        return _deduplicate(layer for item in classifier for layer in _get_output_layers(item))
    if not isinstance(classifier, nn.Module):
        return []
    if (copies := get_running_modules(classifier)) != [classifier]:
        return _get_output_layers(copies)
    # torchvision's LR-ASPP adds the outputs of a low_classifier and a high_classifier.
    children = dict(classifier.named_children())
    if {"low_classifier", "high_classifier"} <= children.keys():
        return _get_output_layers([children["low_classifier"], children["high_classifier"]])
    groups = [layers for child in classifier.children() if (layers := _get_output_layers(child))]
    if not groups or isinstance(classifier, nn.Sequential):
        return groups[-1] if groups else []
    # Layers with the last one's shape are parallel heads. Any other layer precedes it.
    shape = groups[-1][-1].weight.shape
    return _deduplicate(layer for group in groups for layer in group if layer.weight.shape == shape)


def _is_head(module: object) -> bool:
    """A LoRA layer adds to the output of its `base_layer`, whose `weight` it exposes."""
    return isinstance(getattr(module, "base_layer", module), Head)


def _deduplicate(layers: Iterable[Head]) -> list[Head]:
    return list(dict.fromkeys(layers))
