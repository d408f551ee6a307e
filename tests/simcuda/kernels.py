"""Operators that only CUDA has."""

import torch

from tests.simcuda import library

_aten = torch.library.Library("aten", "IMPL")


def install():
    for key in "CUDA", "AutogradCUDA":
        _aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _aten.impl("_thnn_fused_gru_cell", _gru_cell, key)
    for name in (f"_use_{vendor}_ctc_loss{form}" for vendor in ("cudnn", "miopen") for form in ("", ".Tensor")):
        _aten.impl(name, lambda *_: False, "CUDA")
    _aten.impl("record_stream", lambda *_: None, "CUDA")
    for function in _stats, _gather_stats_with_counts, _elemt, _backward_reduce, _backward_elemt:
        _aten.impl(f"batch_norm{function.__name__}", _as_one_kernel(function), "CUDA")


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, gates.detach()


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (xr, xz, xn), (hr, hz, hn) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    new = (xn + (xr + hr).sigmoid() * hn).tanh()
    return new + (xz + hz).sigmoid() * (hidden - new), input_gates.detach()


def _as_one_kernel(function):
    """Run `function` on the host's views of its arguments, so that its temporaries take no device memory."""

    def kernel(*args):
        (device,) = {arg.device for arg in args if torch.is_tensor(arg)}
        with torch.no_grad():
            results = function(*(torch.ops.simcuda.host(arg) if torch.is_tensor(arg) else arg for arg in args))
            moved = []
            for result in results if isinstance(results, tuple) else [results]:
                moved.append(result if result is None else torch.empty_like(result, device=device))
                if result is not None:
                    torch.ops.simcuda.host(moved[-1]).copy_(result)
        library.sim_count_kernel()
        return tuple(moved) if isinstance(results, tuple) else moved[0]

    return kernel


# The family that SyncBatchNorm calls. CUDA's kernels are strict about types, and so are these.


def _wide(tensor):
    return torch.promote_types(tensor.dtype, torch.float32)


def _expect(dtype, *tensors):
    for tensor in tensors:
        if tensor is not None and tensor.dtype != dtype:
            raise RuntimeError(f"Expected a tensor of {dtype}, but got one of {tensor.dtype}")


def _by_channel(x, *tensors):
    return (tensor.view(-1, *[1] * (x.dim() - 2)) for tensor in tensors)


def _others(x):
    return [0, *range(2, x.dim())]


def _stats(x, eps):
    assert x.numel(), "CUDA cannot launch a kernel of no threads"
    variance, mean = torch.var_mean(x.to(_wide(x)), _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats_with_counts(x, means, inverses, running_mean, running_var, momentum, eps, counts):
    typed = x if running_mean is None else running_mean
    _expect(typed.dtype, counts, running_var)
    _expect(_wide(typed), means, inverses)
    assert counts[0] > 0, "CUDA would divide by zero"
    counts = counts.to(means.dtype)[:, None]
    count = counts.sum()
    mean = (means * counts).sum(0) / count
    squares = ((inverses**-2 - eps + (means - mean).square()) * counts).sum(0)
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * running_mean.to(mean.dtype) + momentum * mean)
        running_var.copy_((1 - momentum) * running_var.to(mean.dtype) + momentum * squares / (count - 1))
    return mean, (squares / count + eps).rsqrt()


def _elemt(x, weight, bias, mean, inverse, eps):
    assert x.numel(), "CUDA cannot launch a kernel of no threads"
    _expect(_wide(x), mean, inverse)
    shift = torch.zeros_like(mean) if bias is None else bias
    mean, factor, shift = _by_channel(x, mean, inverse if weight is None else inverse * weight, shift)
    return ((x - mean) * factor + shift).to(x.dtype)


def _backward_reduce(gradient, x, mean, inverse, weight, for_input, for_weight, for_bias):
    _expect(x.dtype, gradient)
    _expect(_wide(x), mean, inverse)
    assert weight is not None or not (for_weight or for_bias), "CUDA takes the results' type from the weight"
    plain = gradient.sum(_others(x), dtype=mean.dtype)
    centred = (gradient * (x - next(_by_channel(x, mean)))).sum(_others(x))
    return (
        *((plain, centred) if for_input else (None, None)),
        (centred * inverse).to(weight.dtype) if for_weight else None,
        plain.to(weight.dtype) if for_bias else None,
    )


def _backward_elemt(gradient, x, mean, inverse, weight, plain, centred, counts):
    _expect(x.dtype, gradient)
    _expect(_wide(x), mean, inverse, weight, plain, centred)
    _expect(torch.int32, counts)
    count, factor = counts.sum().item(), inverse if weight is None else inverse * weight
    mean, offset, slope, factor = _by_channel(x, mean, plain / count, centred * inverse.square() / count, factor)
    return ((gradient - offset - (x - mean) * slope) * factor).to(x.dtype)
