"""Single layers in the cases where Torch7 and PyTorch part."""

import math
import runpy
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.torch7.helpers import (
    CUDNN_LAYERS,
    OWN,
    batch_norm,
    convolution,
    layer,
    longs,
    module_of,
    random,
    saved,
    tensor,
    unpooling,
)
from tests.torch7.recurrent_cases import RECURRENT
from torchrelay import torch7
from torchrelay.formats.t7.reader import Document, load_document
from torchrelay.weights.lua_nn.keys import find_networks
from torchrelay.weights.lua_nn.layer import by_class
from torchrelay.weights.lua_nn.network import Network
from torchrelay.weights.lua_nn.packages import PACKAGES, spec_of

X = torch.arange(24.0).reshape(2, 3, 4)
VECTOR, IMAGE = X[0, 0], torch.from_numpy(random(3, 4, 5))
A, B = torch.from_numpy(random(2, 3, 4))
POOL = {"kW": 2, "kH": 2, "dW": 2, "dH": 2}


def conv_case(name, axes, function, x, **fields):
    value = convolution(f"nn.{name}", 3, 2, axes, **fields)
    return name, value.fields, x, function(x, torch.tensor(value.weight), torch.tensor(value.bias))


def normalised(x, dims, eps):
    return (x - x.mean(dims, keepdim=True)) / (x.var(dims, correction=0, keepdim=True) + eps).sqrt()


TANH = {"modules": [layer("Tanh")]}
MARGINS = {"pad_l": 2, "pad_r": 1, "pad_t": 0, "pad_b": 3}
VOLUME = tensor(3, 4, 6, 5)
NORM = batch_norm("VolumetricBatchNormalization", 3).fields
DECORATORS = "Decorator DontCast NaN Profile Maxout LayerNormalization onmt.Network onmt.NoAttention onmt.MaskedSoftmax"

CASES = [
    ("View", {"size": longs(4)}, VECTOR[None], VECTOR),
    ("View", {"size": longs(4), "numInputDims": 1}, VECTOR[None], VECTOR[None]),
    ("View", {"size": longs(2), "numInputDims": 2}, X, X.reshape(12, 2)),
    ("View", {"size": longs(1, -1), "numInputDims": 1}, X, X.reshape(6, 1, 4)),
    ("Reshape", {"size": longs(2, 2)}, VECTOR, VECTOR.reshape(2, 2)),
    ("Reshape", {"size": longs(2, 2)}, VECTOR[None], VECTOR.reshape(1, 2, 2)),
    ("Reshape", {"size": longs(2, 2), "batchMode": False}, VECTOR[None], VECTOR.reshape(2, 2)),
    ("Sum", {"dimension": 1}, VECTOR, torch.tensor([6.0])),
    ("Sum", {"dimension": 1, "nInputDims": 2, "sizeAverage": True, "squeeze": False}, X, X.mean(1, keepdim=True)),
    ("Min", {"dimension": -2, "nInputDims": 2}, X, X[:, 0]),
    ("Narrow", {"dimension": -1, "index": 2, "length": -2}, X, X[..., 1:3]),
    ("Narrow", {"dimension": 3, "index": -1, "length": 1}, X, X[..., :3]),
    ("Select", {"dimension": -1, "index": -2}, X, X[..., 2]),
    ("Transpose", {"permutations": [[1, 2]], "numInputDims": 2}, X, X.mT),
    ("Squeeze", {"numInputDims": 2}, X[:1, :1], X[0, :1]),
    ("Squeeze", {"dim": 1, "numInputDims": 2}, X[:, :1], X[:, 0]),
    ("Unsqueeze", {"pos": 2, "numInputDims": 1}, X, X[..., None]),
    ("Replicate", {"nfeatures": 2, "dim": 1, "ndim": 1}, X, torch.stack([X, X], 1)),
    ("Padding", {"dim": 1, "pad": 2, "index": 2, "value": 9}, VECTOR, torch.tensor([0.0, 1, 2, 9, 9, 3])),
    ("Padding", {"dim": 1, "pad": -1, "nInputDim": 1}, X[0], F.pad(X[0], (1, 0))),
    ("SoftMax", {}, IMAGE, IMAGE.softmax(0)),
    ("SoftMin", {}, IMAGE[None], (-IMAGE).softmax(0)[None]),
    ("cudnn.SoftMax", {}, IMAGE, IMAGE.exp() / IMAGE.exp().sum()),
    ("Threshold", {"threshold": 1, "val": -5}, VECTOR, torch.tensor([-5.0, -5, 2, 3])),
    ("cudnn.ClippedReLU", {"ceiling": 0.5}, A, A.clamp(0, 0.5)),
    ("SoftShrink", {"lambda": 1}, VECTOR, torch.tensor([0.0, 0, 1, 2])),
    ("HardShrink", {"lambda": 1}, VECTOR, torch.tensor([0.0, 0, 2, 3])),
    ("Sqrt", {"eps": 5}, VECTOR, VECTOR.sqrt()),
    ("Dropout", {"p": 0.25}, X, X * 0.75),
    ("SpatialDropout", {"p": 0.25}, X, X * 0.75),
    ("Normalize", {"p": math.inf, "eps": 1}, -VECTOR, -VECTOR / 4),
    ("Normalize", {"p": 2, "eps": 2}, VECTOR, VECTOR / 4),
    ("CMul", {"weight": random(12)}, X, X * tensor(12).reshape(3, 4)),
    ("CMul", {"weight": random(1, 3, 1)}, X, X * tensor(1, 3, 1)),
    ("CAdd", {"bias": random(4, 3)}, X[0], X[0] + tensor(4, 3).reshape(3, 4)),
    ("Add", {"bias": random(1), "scalar": True}, X, X + tensor(1)),
    ("Bilinear", {"weight": random(2, 4, 4)}, [A, B], torch.einsum("ni,oij,nj->no", A, tensor(2, 4, 4), B)),
    ("CAddTable", {}, [A, B.reshape(12), B.reshape(4, 3)], A + 2 * B),
    ("CMinTable", {}, [A, B], torch.minimum(A, B)),
    ("CosineDistance", {}, [A, B], F.cosine_similarity(A, B)),
    ("DotProduct", {}, [VECTOR, VECTOR], torch.tensor([14.0])),
    ("PairwiseDistance", {"norm": 1}, [A, A], torch.zeros(3)),
    ("MM", {"transA": True}, [A, B], A.T @ B),
    ("SelectTable", {"index": "b"}, {"a": A, "b": B}, B),
    ("SelectTable", {"index": -1}, [A, B], B),
    (
        "onmt.JoinReplicateTable",
        {"dimensionReplicate": 2, "dimensionJoin": 3},
        [X[:, :1], X],
        torch.cat([X[:, [0, 0, 0]], X], 2),
    ),
    ("SpatialAveragePooling", {**POOL, "divide": False}, IMAGE, 4 * F.avg_pool2d(IMAGE, 2)),
    ("SpatialAdaptiveMaxPooling", {"W": 3, "H": 2}, IMAGE, F.adaptive_max_pool2d(IMAGE, (2, 3))),
    (
        "SpatialMaxPooling",
        {"kW": 1, "kH": 1, "dW": 2, "dH": 2, "ceil_mode": True},
        IMAGE,
        F.pad(IMAGE[:, ::2, ::2], (0, 0, 0, 1), value=torch.finfo().min),
    ),
    ("VolumetricMaxPooling", {**POOL, "kT": 2, "dT": 2, "ceil_mode": True}, IMAGE[None], F.max_pool3d(IMAGE[None], 2)),
    ("SpatialUpSamplingNearest", {"scale_factor": 2}, X, X.repeat_interleave(2, 1).repeat_interleave(2, 2)),
    (
        "SpatialUpSamplingBilinear",
        {"oheight": 1, "owidth": 7},
        VECTOR[None, None],
        torch.arange(7.0)[None, None] / 2,
    ),
    (
        "SpatialCrossMapLRN",
        {"size": 3, "alpha": 3, "beta": 1, "k": 1},
        torch.ones(2, 1, 1),
        torch.full((2, 1, 1), 1 / 3),
    ),
    *((name, TANH, A, A.tanh()) for name in DECORATORS.split()),
    ("onmt.FeaturesGenerator", TANH, [A, B], A.tanh()),
    *((name, {}, A, A) for name in ("PrintSize", "CopyGrad", "ZeroGrad", "GradientReversal", "TotalVariation")),
    ("Copy", {"updateOutput": torch7.Function(b"", {})}, A, A),
    ("TanhShrink", {}, A, A - A.tanh()),
    ("Clamp", {"min_val": 0, "max_val": 0.5}, A, A.clamp(0, 0.5)),
    ("Clip", {"minval": 0, "maxval": 0.5}, A, A.clamp(0, 0.5)),
    ("PReLU", {"weight": np.float32([0.5])}, A, F.leaky_relu(A, 0.5)),
    ("CReLU", {"nInputDims": 1}, A, torch.cat([A.relu(), (-A).relu()], 1)),
    ("CReLU", {"nInputDims": 2}, A, torch.cat([A.relu(), (-A).relu()], 0)),
    ("GatedLinearUnit", {}, A, A[:, :2] * A[:, 2:].sigmoid()),
    ("VolumetricDropout", {"p": 0.25}, VOLUME, VOLUME * 0.75),
    ("TotalDropout", {"p": 0.9}, A, A),
    ("WhiteNoise", {"mean": 2, "std": 5}, A, A + 2),
    ("SAdd", {"addend": 2}, A, A + 2),
    ("ArgMax", {"dim": 1, "nInputDim": 1}, X[0], torch.tensor([4, 4, 4])),
    ("ArgMax", {"dim": 1, "nInputDim": 9999}, -VECTOR, torch.tensor([1])),
    ("OneHot", {"outputSize": 3}, torch.tensor([[3.0, 1]]), torch.eye(3)[None, [2, 0]]),
    ("Constant", {"value": random(2), "nInputDim": 1}, A, tensor(2).expand(3, 2)),
    ("Collapse", {"nInputDim": 3}, X, X.flatten()),
    ("Convert", {"inputShape": "b*", "outputShape": "b*"}, X, X),
    ("Convert", {"inputShape": "bhwc", "outputShape": "bchw"}, X, X.permute(2, 0, 1)),
    ("Convert", {"inputShape": "hwb", "outputShape": "bf"}, X, X.transpose(0, 2).reshape(4, 6)),
    ("Convert", {"inputShape": "tb", "outputShape": "b"}, A, A[0]),
    ("Inception", {"modules": [layer("Select", dimension=2, index=1)]}, X, X[0]),
    ("ExpandAs", {}, [A, B[:1]], [A, B[[0, 0, 0]]]),
    ("ZipTable", {}, [[A, B], [X]], [[A, X], [B]]),
    ("ZipTableOneToMany", {}, [X, [A, B]], [[X, A], [X, B]]),
    (
        "LookupTableMaskZero",
        {"weight": random(3, 2)},
        torch.tensor([2, 0]),
        tensor(3, 2)[[2, 0]] * torch.tensor([[1], [0]]),
    ),
    ("cudnn.LogSoftMax", {}, IMAGE, IMAGE - IMAGE.exp().sum().log()),
    ("PixelShuffle", {"upscaleFactor": 2}, VECTOR[:, None, None], VECTOR.reshape(1, 2, 2)),
    ("ShaveImage", {"size": 1}, IMAGE, IMAGE[:, 1:-1, 1:-1]),
    *(
        (name, MARGINS, IMAGE, torch.from_numpy(np.pad(IMAGE, ((0, 0), (0, 3), (2, 1)), mode)))
        for name, mode in [
            ("SpatialZeroPadding", "constant"),
            ("SpatialReplicationPadding", "edge"),
            ("SpatialSymmetricPadding", "symmetric"),
        ]
    ),
    ("SpatialAdaptiveAveragePooling", {"W": 1, "H": 4}, IMAGE, IMAGE.mean(2, keepdim=True)),
    ("SpatialDilatedMaxPooling", {**POOL, "dilationH": 2}, IMAGE, F.max_pool2d(IMAGE, 2, dilation=(2, 1))),
    ("VolumetricAveragePooling", {**POOL, "kT": 1, "dT": 2}, VOLUME, F.avg_pool3d(VOLUME, (1, 2, 2), 2)),
    (
        "inn.SpatialCrossResponseNormalization",
        {"size": 3, "alpha": 1, "beta": 0.5, "k": 2},
        IMAGE[None],
        F.local_response_norm(IMAGE[None], 3, 1, 0.5, 2),
    ),
    conv_case("SpatialDilatedConvolution", "HW", partial(F.conv2d, dilation=(1, 2)), IMAGE, dilationW=2),
    conv_case("VolumetricConvolution", "THW", partial(F.conv3d, padding=(1, 0, 0)), VOLUME, padT=1),
    conv_case("VolumetricDilatedConvolution", "THW", partial(F.conv3d, dilation=(2, 1, 1)), VOLUME, dilationT=2),
    conv_case("VolumetricFullConvolution", "THW", F.conv_transpose3d, VOLUME, adjW=0),
    (
        "TemporalRowConvolution",
        {"weight": random(4, 1, 2), "dW": 1},
        X,
        X[:, :-1] * tensor(4, 1, 2)[:, 0, 0] + X[:, 1:] * tensor(4, 1, 2)[:, 0, 1],
    ),
    (
        "VolumetricBatchNormalization",
        NORM,
        VOLUME,  # one sample, which comes out as a batch of one
        F.batch_norm(
            VOLUME[None], *(torch.tensor(NORM[name]) for name in ("running_mean", "running_var", "weight", "bias"))
        ),
    ),
    ("InstanceNormalization", {"nOutput": 3, "eps": 0.1}, IMAGE[None], normalised(IMAGE[None], (2, 3), 0.1)),
    (
        "AdaptiveInstanceNormalization",
        {"eps": 0.1},
        [IMAGE, torch.tensor([1.0, 5]).expand(3, 2, 2)],
        normalised(IMAGE, (1, 2), 0.1) * 2 + 3,
    ),
    ("AdaptiveInstanceNormalization", {"disabled": True}, [A, B], A),
    ("SpatialConstDiagonal", {"a": random(4), "b": random(4, seed=1)}, A, A * tensor(4) + tensor(4, seed=1)),
    ("w2nn.LeakyReLU", {"negative_scale": 0.5}, A, torch.maximum(A, A / 2)),
    ("w2nn.GradWeight", {"constant_scalar": 3}, A, A),
    ("w2nn.ScaleTable", {}, [X, X[..., :1]], X * X[..., :1]),
    ("w2nn.AuxiliaryLossTable", {"i": 2}, [A, B], B),
]
VALUES = [layer(name, **fields) for name, fields, *_ in CASES]
CHAR_RNN_ONE_HOT = torch7.Object("OneHot", {"outputSize": 3, "_type": "torch.DoubleTensor"})


@pytest.mark.parametrize(("name", "fields", "x", "expected"), CASES, ids=[case[0] for case in CASES])
def test_layer(name, fields, x, expected, tmp_path):
    torch.testing.assert_close(module_of(tmp_path, layer(name, **fields))(x), expected)


@pytest.mark.slow
def test_every_layer_can_be_written_as_source(tmp_path):
    torch7.convert(saved(tmp_path, layer("ParallelTable", *VALUES)), tmp_path / "model")
    rebuilt = runpy.run_path(str(tmp_path / "model" / "model.py"))["load"]()
    torch.testing.assert_close(rebuilt([case[2] for case in CASES]), [case[3] for case in CASES])


def test_one_hot_follows_the_modules_type(tmp_path):
    y = module_of(tmp_path, CHAR_RNN_ONE_HOT).double()(torch.tensor([2]))
    torch.testing.assert_close(y, torch.tensor([[0.0, 1, 0]], dtype=torch.float64))


def test_unpooling_puts_the_maxima_back(tmp_path):
    module = module_of(tmp_path, unpooling())
    planes = module[0](tensor(2, 6, 5))
    torch.testing.assert_close(
        module(tensor(2, 6, 5)), F.max_unpool2d(*F.max_pool2d(planes, 2, return_indices=True), 2)
    )


def test_every_converter_is_run_by_a_test():
    """To pass after adding a layer, add a line to CASES or RECURRENT, or a recording."""
    values = [*VALUES, CHAR_RNN_ONE_HOT, unpooling(), *(case.value for case in RECURRENT.values())]
    values += [value for value, _ in CUDNN_LAYERS.values()]
    documents = [Document("cases", 0, values, "binary", 8, []), *map(load_document, OWN.rglob("*.t7*"))]
    run = set()
    for document in documents:
        for key, root in find_networks(document.value).items():
            network = Network(document, key, root)
            run |= {(each.class_name, each.spec) for each in network.layers} | {(root.class_name, spec_of(root))}
    entries = (entry for table in PACKAGES.values() for entry in by_class(table))
    assert [name for name, spec in entries if (spec.convert or spec.read_as) and (name, spec) not in run] == []


@pytest.mark.parametrize(("shape", "dim"), [((3,), 0), ((2, 3), 1), ((3, 3, 2), 0), ((2, 3, 2), 1), ((3, 3, 2, 2), 1)])
def test_prelu_finds_its_channels(shape, dim, tmp_path):
    y = module_of(tmp_path, layer("PReLU", weight=random(3), nOutputPlane=3))(-torch.ones(shape))
    torch.testing.assert_close(y.movedim(dim, -1).reshape(-1, 3)[-1], -tensor(3))


def test_volumetric_full_convolution_old_and_new(tmp_path):
    new = convolution("nn.VolumetricFullConvolution", 2, 3, "THW", dT=2, padH=1, adjT=1, adjW=0)
    weight, bias, x = torch.tensor(new.weight), torch.tensor(new.bias), tensor(2, 3, 4, 5)
    expected = F.conv_transpose3d(x, weight, bias, (2, 1, 1), (0, 1, 0), (1, 0, 0))
    torch.testing.assert_close(module_of(tmp_path, new)(x), expected)
    old = convolution("nn.VolumetricFullConvolution", 2, 3, "THW", pH=1, weight=new.weight.swapaxes(0, 1))
    torch.testing.assert_close(module_of(tmp_path, old)(x), F.conv_transpose3d(x, weight, bias, 1, (0, 1, 0)))


def test_cudnn_temporal_convolution_runs_along_its_height(tmp_path):
    fields = {"inputFrameSize": 4, "kW": 4, "dW": 1, "kH": 3, "dH": 2, "padH": 1, "weight": random(5, 12)}
    expected = F.conv2d(X[:, None], tensor(5, 12).reshape(5, 1, 3, 4), None, (2, 1), (1, 0))[..., 0].mT
    torch.testing.assert_close(module_of(tmp_path, layer("cudnn.TemporalConvolution", **fields))(X), expected)


def test_the_padding_row_is_used_and_not_trained(tmp_path):
    table = module_of(tmp_path, layer("LookupTable", weight=random(3, 2), paddingValue=2))
    rows = table(torch.tensor([2, 3]))
    rows.sum().backward()
    torch.testing.assert_close(rows, tensor(3, 2)[1:])
    assert table.weight.grad.tolist() == [[0, 0], [0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("name", "fields", "values", "drawn"),
    [
        ("Dropout", {}, {0, 1}, (9, 8, 7)),
        ("Dropout", {"v2": True}, {0, 2}, (9, 8, 7)),
        ("SpatialDropout", {}, {0, 1}, (9, 1, 1)),
    ],
)
def test_dropout_in_training_or_on_request(name, fields, values, drawn, tmp_path):
    training = module_of(tmp_path, layer(name, p=0.5, **fields)).train()
    for module in (training, module_of(tmp_path, layer(name, p=0.5, stochastic_inference=True, **fields))):
        torch.manual_seed(0)
        y = module(torch.ones(9, 8, 7))
        assert set(y.unique().tolist()) == values and (y == y[:, : drawn[1], : drawn[2]]).all()


def test_layers_that_change_only_the_gradient(tmp_path):
    def gradient(value, x):
        x = x.clone().requires_grad_()
        y = module_of(tmp_path, value)(x)
        return torch.autograd.grad(y.sum(), x)[0]

    reversal = layer("GradientReversal", **{"lambda": 3})
    assert gradient(reversal, VECTOR).tolist() == [-1] * 4
    reversal.class_version = 2
    assert gradient(reversal, VECTOR).tolist() == [-3] * 4
    assert gradient(layer("Sqrt"), VECTOR[:2]).tolist() == [0, 0.5]
    x = IMAGE.clone().requires_grad_()
    penalty = ((x[:, :-1, :-1] - x[:, :-1, 1:]) ** 2 + (x[:, :-1, :-1] - x[:, 1:, :-1]) ** 2).sum() / 2
    torch.testing.assert_close(
        gradient(layer("TotalVariation", strength=2), IMAGE), 1 + 2 * torch.autograd.grad(penalty, x)[0]
    )
