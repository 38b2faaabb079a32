"""The papers' networks, and timm backbones with classifier heads."""

import timm
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import uda_regularizers as udar

from ..catalog import DIGIT_NETWORKS, SENSOR_NETWORKS
from ..data.features import load_backbone
from ..settings import Settings

# The float32 temporaries of a block with this many elements fit in the CPU cache.
_BLOCK_SIZE = 2**20


def build_network(settings: Settings, example_batch: Tensor, num_classes: int) -> nn.Sequential:
    """Return a `Sequential` for inputs like `example_batch`. Its last layer is the classifier."""
    out_features = settings.latent * (2 if settings.probabilistic else 1)
    in_channels = example_batch.shape[1]
    if settings.network in SENSOR_NETWORKS.values():
        encoder = _build_sensor_encoder(in_channels, settings.latent, example_batch.ndim == 3)
        return nn.Sequential(*encoder, nn.Linear(settings.latent, num_classes))
    if example_batch.ndim == 2 and (size := settings.frozen_hidden_size):
        hidden_layers = nn.Linear(in_channels, size), nn.BatchNorm1d(size), nn.ReLU()
        return nn.Sequential(*hidden_layers, nn.Linear(size, num_classes))
    if example_batch.ndim == 2:
        return nn.Sequential(nn.BatchNorm1d(in_channels), nn.Linear(in_channels, num_classes))
    if settings.network in DIGIT_NETWORKS:
        encoder = _build_digit_encoder(in_channels, out_features, *DIGIT_NETWORKS[settings.network])
    elif settings.network == "svhn":
        encoder = _build_svhn_encoder(in_channels, out_features)
    elif settings.network == "mian":
        encoder = _build_mian_encoder(in_channels, out_features, example_batch.shape[-1])
    else:
        encoder = _build_pretrained_encoder(settings, out_features)
    latent = [udar.GaussianLatent()] if settings.probabilistic else []
    classifier = nn.Linear(settings.latent or _get_feature_count(encoder[0]), num_classes)
    return nn.Sequential(*encoder, *latent, classifier)


class MomentGroupNorm(nn.GroupNorm):
    """GroupNorm, followed by global average pooling if `pooled`.

    Computing it from per-channel moments keeps the feature maps of a compiled step channels-last,
    and on the CPU avoids materializing the map that would be pooled. In all other cases torch's
    kernel is faster.
    """

    def __init__(self, channels: int, pooled: bool) -> None:
        super().__init__(8, channels)
        self.pooled = pooled

    def forward(self, x: Tensor) -> Tensor:
        if get_proxy_mode() is not None:
            return self._normalize_from_moments(x)
        if x.is_cpu and self.pooled:
            blocks = x.split(max(1, _BLOCK_SIZE // x.shape[1:].numel()))
            return torch.cat([self._normalize_from_moments(block) for block in blocks])
        normalized = super().forward(x)
        return normalized.mean(dim=(2, 3)) if self.pooled else normalized

    def _normalize_from_moments(self, x: Tensor) -> Tensor:
        promoted = x.to(torch.promote_types(x.dtype, self.weight.dtype))
        means, mean_squares = (
            power.sum(dim=(2, 3)).unflatten(1, (self.num_groups, -1)) / x.shape[2:].numel()
            for power in (promoted, promoted * promoted)
        )
        group_mean = means.mean(dim=2, keepdim=True)
        variance = (mean_squares.mean(dim=2, keepdim=True) - group_mean * group_mean).clamp_min(0)
        inverse_std = torch.rsqrt(variance + self.eps)
        if self.pooled:
            return torch.addcmul(
                self.bias, ((means - group_mean) * inverse_std).flatten(1), self.weight
            )
        scale = inverse_std * self.weight.view(self.num_groups, -1)
        shift = self.bias - (group_mean * scale).flatten(1)
        return (promoted * scale.flatten(1)[..., None, None] + shift[..., None, None]).to(x.dtype)


def _build_digit_encoder(
    in_channels: int, out_features: int, hidden_channels: tuple[int, ...], first_stride: int
) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for index, (out_channels, stride) in enumerate(
        zip((*hidden_channels, out_features), (first_stride, 2, 1, 1), strict=True)
    ):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)
        norm = MomentGroupNorm(out_channels, index == len(hidden_channels))
        layers += [convolution, nn.ReLU(inplace=True), norm]
        in_channels = out_channels
    return layers


def _build_sensor_encoder(in_channels: int, out_features: int, is_series: bool) -> list[nn.Module]:
    """Return three strided 1-D convolutions for a time series, and otherwise two linear layers."""
    layers: list[nn.Module] = []
    for size in (32, 32, out_features) if is_series else (128, out_features):
        layer = nn.Conv1d(in_channels, size, 5, 2) if is_series else nn.Linear(in_channels, size)
        layers += [layer, nn.BatchNorm1d(size), nn.ReLU()]
        in_channels = size
    return [*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten()] if is_series else layers


def _build_svhn_encoder(in_channels: int, out_features: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for out_channels in (64, 128, 256):
        convolution = nn.Conv2d(in_channels, out_channels, 5, 2, padding=2)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
        in_channels = out_channels
    return [
        *layers,
        nn.Flatten(),
        nn.Linear(256 * 4 * 4, out_features),
        nn.BatchNorm1d(out_features),
    ]


def _build_mian_encoder(in_channels: int, out_features: int, image_size: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for out_channels, has_pooling in ((64, True), (64, True), (128, False)):
        convolution = nn.Conv2d(in_channels, out_channels, 5, padding=2)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
        layers += [nn.MaxPool2d(3, 2, padding=1)] if has_pooling else []
        in_channels = out_channels
    hidden_layers = [
        nn.Linear(128 * (image_size // 4) ** 2, 3072),
        nn.BatchNorm1d(3072),
        nn.ReLU(),
        nn.Dropout(),
    ]
    return [
        *layers,
        nn.Flatten(),
        *hidden_layers,
        nn.Linear(3072, out_features),
        nn.BatchNorm1d(out_features),
        nn.ReLU(),
    ]


def _build_pretrained_encoder(settings: Settings, out_features: int) -> list[nn.Module]:
    backbone = load_backbone(settings.network, settings.image_size)
    if settings.frozen_norm:
        timm.layers.freeze_batch_norm_2d(backbone)
    if not out_features:
        return [backbone]
    output_layers = [] if settings.probabilistic else [nn.BatchNorm1d(out_features), nn.ReLU()]
    return [backbone, nn.Linear(_get_feature_count(backbone), out_features), *output_layers]


def _get_feature_count(timm_model: nn.Module) -> int:
    feature_count = getattr(timm_model, "head_hidden_size", timm_model.num_features)
    assert isinstance(feature_count, int)
    return feature_count
