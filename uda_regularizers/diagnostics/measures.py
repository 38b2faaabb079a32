"""Estimates of the distance between two domains. Samples must be in random order."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional import mixture_log_prob

_NEIGHBOUR_COUNT = 10
_DENSITY_TEMPERATURE = 0.05


def estimate_kl_divergences(source: Tensor, target: Tensor) -> tuple[float, float]:
    """Return KL(target, source) and KL(source, target) between kernel density estimates.

    Each density is fitted on half of the samples and evaluated on the rest, so equal domains give
    0. Both use one bandwidth, from Scott's rule, and the result is invariant to the inputs' scale.
    """
    fit_count, feature_count = min(len(source), len(target)) // 2, source.shape[1]
    pooled_std = torch.cat([source, target]).var(dim=0).mean().sqrt().clamp_min(1e-12)
    source, target = source / pooled_std, target / pooled_std
    std = source.new_full((fit_count, feature_count), fit_count ** (-1 / (feature_count + 4)))

    def estimate_kl(p_samples: Tensor, q_samples: Tensor) -> float:
        held_out = p_samples[fit_count:]
        log_p, log_q = (
            mixture_log_prob(held_out, samples[:fit_count], std)
            for samples in (p_samples, q_samples)
        )
        return (log_p - log_q).mean().clamp_min(0).item()

    return estimate_kl(target, source), estimate_kl(source, target)


def estimate_domain_separation(source: Tensor, target: Tensor) -> tuple[float, float]:
    """Return I(Z; V) in nats and the H-divergence, from a leave-one-out k-NN discriminator."""
    sample_count = min(len(source), len(target))
    samples = torch.cat([source[:sample_count], target[:sample_count]])
    samples = samples - samples.mean(dim=0)
    neighbour_count = min(_NEIGHBOUR_COUNT, sample_count - 1)
    nearest = (
        torch.cdist(samples, samples).fill_diagonal_(torch.inf).topk(neighbour_count, largest=False)
    )
    is_target = torch.arange(2 * sample_count, device=samples.device) >= sample_count
    votes = is_target[nearest.indices].sum(dim=1)
    # The joint distribution of the votes and the domain. The votes are a function of Z.
    counts = torch.bincount(2 * votes + is_target, minlength=2 * neighbour_count + 2)
    joint = counts.view(-1, 2) / len(samples)
    information = math.log(2) + torch.xlogy(joint, joint / joint.sum(1, keepdim=True)).nansum()
    error_rate = ((2 * votes > neighbour_count) != is_target).float().mean()
    return information.clamp_min(0).item(), (2 - 4 * error_rate).clamp_min(0).item()


def compute_neighbourhood_density(logits: Tensor) -> float:
    """Return the soft neighbourhood density (Saito et al. 2021): the mean neighbour entropy."""
    directions = F.normalize(logits.softmax(dim=1), dim=1)
    similarity = (directions @ directions.T / _DENSITY_TEMPERATURE).fill_diagonal_(-torch.inf)
    return torch.special.entr(similarity.softmax(dim=1)).sum(dim=1).mean().item()


def find_neighbours(features: Tensor) -> Tensor:
    """Return the indices of each sample's 3 nearest others, by the cosine of centred features."""
    directions = F.normalize(features - features.mean(dim=0), dim=1)
    return (directions @ directions.T).fill_diagonal_(-torch.inf).topk(3).indices
