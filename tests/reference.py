"""Direct implementations of the papers' formulas: references for correctness and speed."""

import contextlib
import math

import torch
import torch.nn.functional as F
from torch import distributions
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


def mixture_log_prob(z, mean, std):
    uniform = distributions.Categorical(logits=mean.new_zeros(len(mean)), validate_args=False)
    normal = distributions.Normal(mean, std, validate_args=False)
    components = distributions.Independent(normal, 1, validate_args=False)
    return distributions.MixtureSameFamily(uniform, components, validate_args=False).log_prob(z)


def mixture_divergences(sample, mean, std, num_source, skew=(0, 0)):
    def estimate_kl(p_indices, q_indices, fraction):
        p, q = (
            mixture_log_prob(sample[p_indices], mean[indices], std[indices])
            for indices in (p_indices, q_indices)
        )
        if fraction:
            q = torch.stack([q + math.log(1 - fraction), p + math.log(fraction)]).logsumexp(dim=0)
        return (p - q).mean()

    source, target = slice(num_source), slice(num_source, None)
    return torch.stack([estimate_kl(target, source, skew[0]), estimate_kl(source, target, skew[1])])


def spectral_penalty(features, top_k=1):
    return torch.linalg.svdvals(features)[:top_k].square().sum()


def add_gradient_penalty(loss, parameters, weight):
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, create_graph=True, allow_unused=True)
    return loss + weight * sum(
        gradient.square().sum() for gradient in gradients if gradient is not None
    )


class _ClampedHardsigmoid(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.hardsigmoid:
            return F.relu6(args[0] + 3) / 6
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def use_unfused_operators():
    """Replace fused operators that torch cannot differentiate twice with unfused equivalents."""
    with sdpa_kernel(SDPBackend.MATH), _ClampedHardsigmoid():
        yield
