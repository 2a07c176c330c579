import itertools

import numpy as np
import pytest

from tests.onnx_check import check_node, ints, normal

X = normal(2, 3, 4)


@pytest.mark.parametrize("perm", list(itertools.permutations(range(3))))
def test_transpose(perm):
    check_node("Transpose", X, perm=perm)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (2, 3, 4)])
def test_transpose_without_perm(shape):
    check_node("Transpose", normal(*shape))


def test_transpose_of_rank_one():
    check_node("Transpose", normal(5), perm=[0])


def test_reshapes():
    check_node("Reshape", X, ints(0, -1, 2))
    check_node("Flatten", X, axis=2)
    check_node("Unsqueeze", X, ints(0, -1))
    check_node("Unsqueeze", X, axes=[1], opset=11)
    check_node("Squeeze", normal(2, 1, 3), ints(1))
    check_node("Squeeze", normal(2, 1, 3), axes=[-2], opset=11)


def test_repeats():
    check_node("Expand", normal(3, 1), ints(2, 1, 4))
    check_node("Tile", X, ints(2, 1, 3))


def test_concat_and_split():
    check_node("Concat", X, normal(2, 1, 4), normal(2, 0, 4), axis=-2)
    check_node("Split", X, ints(1, 3), axis=2, outputs=2)
    check_node("Split", X, axis=1, num_outputs=2, outputs=2)
    check_node("Split", X, axis=2, outputs=2, opset=11)
    check_node("Split", X, axis=2, split=[3, 1], outputs=2, opset=11)


@pytest.mark.parametrize(
    "bounds",
    [
        ([1], [2]),
        ([1, -3], [100, -1], [1, -1]),
        ([-100], [2], [2]),
        ([7], [9], [1]),
        ([0, 3], [3, 0], [1, 2], [2, -2]),
        ([-1], [-100], [0], [-1]),
    ],
)
def test_slice(bounds):
    check_node("Slice", X, *(ints(*bound) for bound in bounds))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(mode):
    check_node("Pad", X, ints(0, 2, 1, 1, 0, 3), mode=mode)
    check_node("Pad", X, ints(2, 1), np.float32(0.5), ints(-1), mode=mode)


def test_pad_that_crops():
    check_node("Pad", X, ints(0, -1, 2, 1, 1, -1), opset=11)


def test_center_crop_pad():
    check_node("CenterCropPad", X, ints(6, 1), axes=[1, 2])


def test_rearrangements():
    check_node("Trilu", X, np.int64(1), upper=0)
    check_node("Compress", X, np.array([True, False, True]), axis=1)
    check_node("ReverseSequence", X, ints(2, 3), batch_axis=0, time_axis=1)
    check_node("SpaceToDepth", normal(1, 2, 4, 2), blocksize=2)
    for mode in ("DCR", "CRD"):
        check_node("DepthToSpace", normal(1, 8, 2, 3), blocksize=2, mode=mode)


@pytest.mark.parametrize("bounds", [(0.5, 3.1, 0.7), (2, -1.2, -0.5)])
def test_range(bounds):
    check_node("Range", *np.float32(bounds), forms=["static"])
