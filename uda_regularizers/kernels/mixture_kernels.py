"""Triton kernels for the log density of a uniform mixture of diagonal Gaussians.

With u = (z - mean) / std, the logit of a (sample, component) pair is -sum_k(u^2 / 2 + log std).
Differences are computed before squaring, so float32 is sufficient at any scale.

A tile has shape (DIM_BLOCK_SIZE, REDUCTION_SIZE, BLOCK_SIZE): a chunk of feature dimensions, the
axis that a program reduces, and its output axis. Each reduction is divided among `split_count`
programs. No two programs write to the same address, so the results are deterministic.

PER_SAMPLE: the output axis indexes samples and the reduced axis components, or else the reverse.
PAIRED: sample i is drawn from component i. The first `num_source` components form the source
mixture and the rest the target mixture, and the result is the two KL divergences.
SECOND_ORDER: compute the derivative along `direction`, the stacked tangents of z, mean and std.
`size_class` is only the autotuner's key.
"""

import triton
import triton.language as tl

DIM_BLOCK_SIZE = tl.constexpr(4)
_SIZE_ARGUMENTS = [
    "n", "m", "num_source", "split_count", "sample_splits", "component_splits", "size_class",
]  # fmt: skip
_HALF_LOG_2PI = tl.constexpr(0.9189385332046727)


@triton.jit
def _compute_offsets(index, k, d):
    return index.to(tl.int64)[None, :] * d + k[:, None]


@triton.jit
def _load_chunk(pointer, index, index_mask, k, d, padding):
    mask = index_mask[None, :] & (k < d)[:, None]
    return tl.load(pointer + _compute_offsets(index, k, d), mask=mask, other=padding).to(tl.float32)


@triton.jit
def _broadcast_chunk(chunk, IS_OUTPUT_AXIS: tl.constexpr):
    return chunk[:, None, :] if IS_OUTPUT_AXIS else chunk[:, :, None]


@triton.jit
def _broadcast_vector(vector, IS_OUTPUT_AXIS: tl.constexpr):
    return vector[None, :] if IS_OUTPUT_AXIS else vector[:, None]


@triton.jit
def _standardize(inputs, pairs, k, PER_SAMPLE: tl.constexpr, SECOND_ORDER: tl.constexpr):
    """Return u, std, and the tangents of u and log std, for the feature dimensions `k`."""
    z, mean, std, direction, n, m, d = inputs
    samples, sample_mask, components, component_mask = pairs
    scale = _load_chunk(std, components, component_mask, k, d, 1.0)
    inverse_std = _broadcast_chunk(1.0 / scale, not PER_SAMPLE)
    point = _broadcast_chunk(_load_chunk(z, samples, sample_mask, k, d, 0.0), PER_SAMPLE)
    centre = _broadcast_chunk(
        _load_chunk(mean, components, component_mask, k, d, 0.0), not PER_SAMPLE
    )
    u = (point - centre) * inverse_std
    u_dot = u
    log_std_dot = inverse_std
    if SECOND_ORDER:
        mean_indices = components.to(tl.int64) + n
        point_dot = _broadcast_chunk(
            _load_chunk(direction, samples, sample_mask, k, d, 0.0), PER_SAMPLE
        )
        centre_dot = _broadcast_chunk(
            _load_chunk(direction, mean_indices, component_mask, k, d, 0.0), not PER_SAMPLE
        )
        scale_dot = _load_chunk(direction, mean_indices + m, component_mask, k, d, 0.0)
        log_std_dot = _broadcast_chunk(scale_dot / scale, not PER_SAMPLE)
        u_dot = tl.fma(-u, log_std_dot, (point_dot - centre_dot) * inverse_std)
    return u, scale, u_dot, log_std_dot


@triton.jit
def _compute_logits(
    inputs, pairs, PER_SAMPLE: tl.constexpr, SECOND_ORDER: tl.constexpr,
    REDUCTION_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Return a tile of logits and their tangents.

    Logits reach 1e8 at small std, so the backward pass must recompute them bit for bit. The
    explicit fma calls and summation order fix the rounding.
    """
    energy = tl.zeros((REDUCTION_SIZE, BLOCK_SIZE), tl.float32)
    energy_dot = tl.zeros((REDUCTION_SIZE, BLOCK_SIZE), tl.float32)
    log_scale = tl.zeros((DIM_BLOCK_SIZE, REDUCTION_SIZE if PER_SAMPLE else BLOCK_SIZE), tl.float32)
    for start in tl.range(0, inputs[6], DIM_BLOCK_SIZE, num_stages=STAGES):
        k = start + tl.arange(0, DIM_BLOCK_SIZE)
        u, scale, u_dot, log_std_dot = _standardize(inputs, pairs, k, PER_SAMPLE, SECOND_ORDER)
        log_scale += tl.log(scale)
        u0, u1, u2, u3 = _unbind_four(u)
        energy = tl.fma(u3, u3, tl.fma(u2, u2, tl.fma(u1, u1, tl.fma(u0, u0, energy))))
        if SECOND_ORDER:
            energy_dot += tl.sum(tl.fma(u, u_dot, log_std_dot), axis=0)
    log_scale_sum = tl.sum(
        tl.sum(tl.reshape(log_scale, (2, 2, log_scale.shape[1])), axis=0), axis=0
    )
    return tl.fma(energy, -0.5, -_broadcast_vector(log_scale_sum, not PER_SAMPLE)), -energy_dot


@triton.jit
def _unbind_four(tile):
    even, odd = tl.split(
        tl.reshape(tl.permute(tile, (1, 2, 0)), (tile.shape[1], tile.shape[2], 2, 2))
    )
    slice0, slice1 = tl.split(even)
    slice2, slice3 = tl.split(odd)
    return slice0, slice1, slice2, slice3


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def compute_partial_sums(
    z, mean, std, direction, partials, n, m, d, num_source, split_count, size_class,
    PAIRED: tl.constexpr, SECOND_ORDER: tl.constexpr,
    REDUCTION_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Write the online log-sum-exp of one split to `partials`: (mixtures, split_count, 3, n)."""
    samples = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    split_index, mixture = tl.program_id(1), tl.program_id(2)
    first, end = 0, m
    if PAIRED:
        first, end = mixture * num_source, tl.where(mixture == 0, num_source, m)
    max_logit = tl.full((BLOCK_SIZE,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_SIZE,), tl.float32)
    total_dot = tl.zeros((BLOCK_SIZE,), tl.float32)
    for start in range(first + split_index * REDUCTION_SIZE, end, split_count * REDUCTION_SIZE):
        components = start + tl.arange(0, REDUCTION_SIZE)
        logits, logits_dot = _compute_logits(
            (z, mean, std, direction, n, m, d),
            (samples, samples < n, components, components < end),
            True, SECOND_ORDER, REDUCTION_SIZE, BLOCK_SIZE, STAGES,
        )  # fmt: skip
        logits = tl.where((components < end)[:, None], logits, float("-inf"))
        new_max = tl.maximum(max_logit, tl.max(logits, axis=0))
        rescale = tl.exp(max_logit - new_max)
        weights = tl.exp(logits - new_max[None, :])
        total = total * rescale + tl.sum(weights, axis=0)
        if SECOND_ORDER:
            total_dot = total_dot * rescale + tl.sum(weights * logits_dot, axis=0)
        max_logit = new_max
    address = partials + (mixture * split_count + split_index).to(tl.int64) * 3 * n + samples
    tl.store(address, max_logit, mask=samples < n)
    tl.store(address + n, total, mask=samples < n)
    tl.store(address + n + n, total_dot, mask=samples < n)


@triton.jit
def _merge_mixture(partials, samples, n, split_count):
    """Return a mixture's maximum logit, sum of exp(logit - maximum), and log-density tangent."""
    index_mask = samples < n
    max_logit = tl.full(samples.shape, float("-inf"), tl.float32)
    total = tl.zeros(samples.shape, tl.float32)
    total_dot = tl.zeros(samples.shape, tl.float32)
    address = partials + samples
    for _ in range(split_count):
        split_max = tl.load(address, mask=index_mask, other=0.0)
        new_max = tl.maximum(max_logit, split_max)
        rescale, split_scale = tl.exp(max_logit - new_max), tl.exp(split_max - new_max)
        total = total * rescale + split_scale * tl.load(address + n, mask=index_mask, other=1.0)
        total_dot = total_dot * rescale + split_scale * tl.load(
            address + n + n, mask=index_mask, other=0.0
        )
        max_logit = new_max
        address += 3 * n.to(tl.int64)
    return max_logit, total, tl.div_rn(total_dot, total)


@triton.jit
def _store_statistics(statistics, samples, n, max_logit, total, tangent):
    # Stored separately: adding log(total) to a `max_logit` of 1e8 would round it away in float32.
    tl.store(statistics + samples, max_logit, mask=samples < n)
    tl.store(statistics + samples + n, total, mask=samples < n)
    tl.store(statistics + samples + n + n, tangent, mask=samples < n)


@triton.jit
def _apply_skew(log_ratio, skew):
    """Return log(p / ((1 - skew) q + skew p)), its slope in `log_ratio`, and 1 - slope."""
    log_q = tl.log(1.0 - skew) - log_ratio
    log_p = tl.where(skew > 0, tl.log(tl.maximum(skew, 1e-37)), float("-inf"))
    log_max = tl.maximum(log_q, log_p)
    q, p = tl.exp(log_q - log_max), tl.exp(log_p - log_max)
    return -log_max - tl.log(q + p), q / (q + p), p / (q + p)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def merge_partial_sums(
    partials, statistics, result, n, m, d, num_source, split_count, target_skew, source_skew,
    PAIRED: tl.constexpr, SECOND_ORDER: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Reduce `partials` to `statistics`, shape (mixtures, 3, n), and `result`, in one program."""
    target_term = tl.zeros((BLOCK_SIZE,), tl.float32)
    source_term = tl.zeros((BLOCK_SIZE,), tl.float32)
    mixture_stride = 3 * n.to(tl.int64)
    for start in range(0, n, BLOCK_SIZE):
        samples = start + tl.arange(0, BLOCK_SIZE)
        max_logit, total, tangent = _merge_mixture(partials, samples, n, split_count)
        if PAIRED:
            target_max, target_total, target_tangent = _merge_mixture(
                partials + split_count * mixture_stride, samples, n, split_count
            )
            is_target = samples >= num_source
            sign = tl.where(is_target, 1.0, -1.0)
            log_ratio = (
                target_max
                - max_logit
                + tl.log(target_total / total * num_source / (m - num_source))
            )
            skew = tl.where(is_target, target_skew, source_skew).to(tl.float32)
            value, slope, slope_complement = _apply_skew(sign * log_ratio, skew)
            ratio_dot = sign * (target_tangent - tangent)
            # Fold the skew's chain rule into the statistics that the gradient kernel already loads.
            scale, shift = 1.0 / tl.maximum(slope, 1e-25), slope_complement * ratio_dot
            _store_statistics(statistics, samples, n, max_logit, total * scale, tangent + shift)
            _store_statistics(
                statistics + mixture_stride,
                samples,
                n,
                target_max,
                target_total * scale,
                target_tangent + shift,
            )
            if SECOND_ORDER:
                value = slope * ratio_dot
            target_term += tl.where(is_target & (samples < n), value, 0.0)
            source_term += tl.where(is_target, 0.0, value)
        else:
            _store_statistics(statistics, samples, n, max_logit, total, tangent)
            value = tangent if SECOND_ORDER else max_logit + tl.log(total / m) - _HALF_LOG_2PI * d
            tl.store(result + samples, value, mask=samples < n)
    if PAIRED:
        tl.store(result, tl.sum(target_term) / (n - num_source))
        tl.store(result + 1, tl.sum(source_term) / num_source)


@triton.jit
def _load_statistic(
    statistics, pairs, n, num_source, PAIRED: tl.constexpr, PER_SAMPLE: tl.constexpr
):
    """Load a per-sample statistic for each pair, from the mixture of the pair's component."""
    samples, index_mask, components, _ = pairs
    value = _broadcast_vector(tl.load(statistics + samples, mask=index_mask, other=1.0), PER_SAMPLE)
    if PAIRED:
        target = tl.load(statistics + 3 * n.to(tl.int64) + samples, mask=index_mask, other=1.0)
        is_source = _broadcast_vector(components < num_source, not PER_SAMPLE)
        value = tl.where(is_source, value, _broadcast_vector(target, PER_SAMPLE))
    return value


@triton.jit
def _load_upstream(upstream, pairs, n, num_source, PAIRED: tl.constexpr, PER_SAMPLE: tl.constexpr):
    """Load the gradient with respect to the log density that each pair contributes to."""
    samples, index_mask, components, _ = pairs
    if PAIRED:
        target_term, source_term = (
            tl.load(upstream) / (n - num_source),
            -tl.load(upstream + 1) / num_source,
        )
        gradient = _broadcast_vector(
            tl.where(samples < num_source, source_term, target_term), PER_SAMPLE
        )
        gradient *= _broadcast_vector(tl.where(components < num_source, -1.0, 1.0), not PER_SAMPLE)
    else:
        gradient = _broadcast_vector(
            tl.load(upstream + samples, mask=index_mask, other=0.0), PER_SAMPLE
        )
    return gradient


@triton.jit
def _accumulate(pointer, index, index_mask, k, d, sums, resume):
    """Store `sums`, added to the stored values if `resume` is true."""
    address = pointer + _compute_offsets(index, k, d)
    mask = index_mask[None, :] & (k < d)[:, None]
    # The Triton interpreter types scalar comparisons as integers, so `mask & resume` is not
    # boolean.
    previous = tl.load(address, mask=tl.where(resume, mask, False), other=0.0)
    tl.store(address, previous + sums, mask=mask)


@triton.jit
def _reduce_gradients(
    inputs, statistics, upstream, output, num_source, program, split_count,
    PER_SAMPLE: tl.constexpr, PAIRED: tl.constexpr, SECOND_ORDER: tl.constexpr,
    REDUCTION_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Accumulate one split of the reduction into a block of sample or component gradients."""
    n, m, d = inputs[4], inputs[5], inputs[6]
    output_count, reduction_count = (n, m) if PER_SAMPLE else (m, n)
    split_index = program % split_count
    output_indices = program // split_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    output_mask = output_indices < output_count
    stacked_count = n.to(tl.int64) + 2 * m if PAIRED else output_count * (1 if PER_SAMPLE else 2)
    output += split_index.to(tl.int64) * stacked_count * d
    for start in range(split_index * REDUCTION_SIZE, reduction_count, split_count * REDUCTION_SIZE):
        reduction_indices = start + tl.arange(0, REDUCTION_SIZE)
        reduction_mask = reduction_indices < reduction_count
        if PER_SAMPLE:
            pairs = (output_indices, output_mask, reduction_indices, reduction_mask)
        else:
            pairs = (reduction_indices, reduction_mask, output_indices, output_mask)
        logits, logits_dot = _compute_logits(
            inputs, pairs, PER_SAMPLE, SECOND_ORDER, REDUCTION_SIZE, BLOCK_SIZE, STAGES
        )
        logits = tl.where(reduction_mask[:, None] & output_mask[None, :], logits, float("-inf"))
        weights = tl.exp(
            logits - _load_statistic(statistics, pairs, n, num_source, PAIRED, PER_SAMPLE)
        )
        weights /= _load_statistic(statistics + n, pairs, n, num_source, PAIRED, PER_SAMPLE)
        weights *= _load_upstream(upstream, pairs, n, num_source, PAIRED, PER_SAMPLE)
        tangent = _load_statistic(statistics + n + n, pairs, n, num_source, PAIRED, PER_SAMPLE)
        weights_dot = (weights * (logits_dot - tangent))[None, :, :]
        weight_sum = tl.sum(weights, axis=0)[None, :]
        weights = weights[None, :, :]
        resume = start > split_index * REDUCTION_SIZE
        for k_start in tl.range(0, d, DIM_BLOCK_SIZE, num_stages=STAGES):
            k = k_start + tl.arange(0, DIM_BLOCK_SIZE)
            u, scale, u_dot, log_std_dot = _standardize(inputs, pairs, k, PER_SAMPLE, SECOND_ORDER)
            if SECOND_ORDER:
                combined = weights_dot - weights * log_std_dot
                mean_term = combined * u + weights * u_dot
                std_term = tl.sum(combined * (u * u - 1.0) + 2.0 * weights * u * u_dot, axis=1)
            else:
                mean_term = weights * u
                std_term = tl.sum(mean_term * u, axis=1) - weight_sum
            if PER_SAMPLE:
                mean_term = tl.sum(mean_term * _broadcast_chunk(1.0 / scale, False), axis=1)
                _accumulate(output, output_indices, output_mask, k, d, -mean_term, resume)
            else:
                std_indices = output_indices.to(tl.int64) + m
                _accumulate(
                    output,
                    output_indices,
                    output_mask,
                    k,
                    d,
                    tl.sum(mean_term, axis=1) / scale,
                    resume,
                )
                _accumulate(output, std_indices, output_mask, k, d, std_term / scale, resume)
        tl.debug_barrier()  # The next tile reads these sums back.


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def accumulate_gradients(
    z, mean, std, direction, statistics, upstream, sample_output, component_output,
    n, m, d, num_source, sample_splits, component_splits, size_class,
    PAIRED: tl.constexpr, SECOND_ORDER: tl.constexpr,
    REDUCTION_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Write partial gradients to `sample_output` (z) and `component_output` (mean and std).

    The shapes are (sample_splits, n, d) and (component_splits, 2 m, d). If PAIRED, the split counts
    are equal and both outputs are one buffer of shape (sample_splits, n + 2 m, d).
    """
    inputs = (z, mean, std, direction, n, m, d)
    if PAIRED:
        component_output += n.to(tl.int64) * d
    program = tl.program_id(0)
    component_programs = tl.cdiv(m, BLOCK_SIZE) * component_splits
    if program < component_programs:
        _reduce_gradients(
            inputs, statistics, upstream, component_output, num_source, program, component_splits,
            False, PAIRED, SECOND_ORDER, REDUCTION_SIZE, BLOCK_SIZE, STAGES,
        )  # fmt: skip
    else:
        _reduce_gradients(
            inputs, statistics, upstream, sample_output, num_source, program - component_programs,
            sample_splits, True, PAIRED, SECOND_ORDER, REDUCTION_SIZE, BLOCK_SIZE, STAGES,
        )  # fmt: skip
