"""The MinkowskiEngine layer's helpers for data loaders."""

import numpy as np
import pytest
import torch

from points_kernels.compat.MinkowskiEngine import utils


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_ignore_label_goes_to_the_cell_whose_labels_disagree(convert):
    """The original gives [-100, 2, 4]."""
    points, labels = convert([[0.1], [0.2], [1.5], [1.6], [2.5]]), convert(np.uint8([1, 1, 2, 3, 4]))
    cells, agreed = utils.sparse_quantize(points, labels=labels)
    assert (cells.tolist(), agreed.tolist()) == ([[0], [1], [2]], [1, -100, 4])
    assert type(cells) is type(agreed) is type(points)


@pytest.mark.parametrize("columns", [1, 3, 4, 7])
@pytest.mark.parametrize("rows", [0, 200])
def test_quantisation_keeps_each_cells_first_point(columns, rows):
    points, firsts = np.random.default_rng(0).uniform(-1, 1, (rows, columns))[::-1], {}
    cells = list(map(tuple, np.floor(points / 0.7).tolist()))
    for row, cell in enumerate(cells):
        firsts.setdefault(cell, row)
    options = {"quantization_size": 0.7, "return_index": True, "return_inverse": True}
    kept, features, index, inverse = utils.sparse_quantize(points, points, **options)
    assert kept.dtype == torch.int32 and list(map(tuple, kept.tolist())) == list(firsts)
    assert index.tolist() == list(firsts.values()) and index[inverse].tolist() == [firsts[c] for c in cells]
    np.testing.assert_array_equal(features, points[index.numpy()])
    assert torch.equal(utils.sparse_quantize(points, quantization_size=0.7, return_maps_only=True), index)


def test_cells_are_found_in_the_dtype_that_the_original_uses():
    point = np.float32([[0.7]])
    assert utils.sparse_quantize(point, quantization_size=0.1).item() == 7
    assert utils.sparse_quantize(point, quantization_size=[0.1]).item() == 6
    assert utils.sparse_quantize(torch.tensor(point), quantization_size=[0.1]).item() == 7
    assert utils.sparse_quantize(torch.tensor([[2**24 + 1]])).item() == 2**24 + 1


def test_collation(caplog):
    samples = [
        (np.array([[-0.5, 1]]), np.ones((1, 3), np.float32), np.array([7])),
        (torch.tensor([[2, 3], [4, 5]]), torch.zeros(2, 3), torch.tensor([8, 9])),
        (np.zeros((0, 2)), np.zeros((0, 3), np.float32), np.zeros(0, int)),
    ]
    coords, feats, labels = utils.batch_sparse_collate(samples)
    assert coords.dtype == torch.int32 and coords.tolist() == [[0, -1, 1], [1, 2, 3], [1, 4, 5]]
    assert (feats[:, 0].tolist(), labels.tolist()) == ([1, 0, 0], [7, 8, 9])
    clouds, features, _ = zip(*samples, strict=True)
    assert utils.batched_coordinates(clouds, torch.float32)[0].tolist() == [0, -0.5, 1]
    assert utils.sparse_collate(clouds, features, ["a", "b", "c"])[2] == ["a", "b", "c"]
    assert len(utils.SparseCollation(3)(samples)[0]) == 3 and not caplog.text
    assert utils.SparseCollation(2)(samples)[2].tolist() == [7] and "only 1 of 3 samples" in caplog.text


@pytest.mark.parametrize(
    ("shape", "mode", "fan"),
    [((27, 16, 64), "fan_in", 432), ((27, 16, 64), "fan_out", 1728), ((64, 400), "fan_in", 400)],
)
def test_kaiming_normal(shape, mode, fan):
    kernel = torch.nn.Parameter(torch.empty(shape))
    utils.kaiming_normal_(kernel, mode=mode, nonlinearity="relu")
    assert kernel.std().item() == pytest.approx((2 / fan) ** 0.5, rel=0.03)


def test_hashes():
    word = np.array([list(b"foobar")])
    assert utils.fnv_hash_vec(word).tolist() == [0x340D8765A4DDA9C2]  # FNV-1's published test vector
    assert utils.fnv_hash_vec(np.array([[-1.0]])).tolist() == [0xAF63BD4C8601B7DF ^ (2**64 - 1)]
    cells = np.random.default_rng(0).integers(-5, 5, (50, 3))
    shifted = cells - cells.min(0)
    np.testing.assert_array_equal(
        utils.ravel_hash_vec(cells), np.ravel_multi_index(shifted.T, shifted.max(0) + 1)
    )


def test_bad_input():
    points = np.zeros((2, 3))
    for error, message, call in [
        (TypeError, "must be a NumPy array or a Tensor", lambda: utils.sparse_quantize([[0, 0, 0]])),
        (ValueError, "must be finite and fit int32", lambda: utils.sparse_quantize(points + np.nan)),
        (ValueError, "must be finite and fit int32", lambda: utils.batched_coordinates([points + 3e9])),
        (ValueError, "one positive number or 3", lambda: utils.sparse_quantize(points, quantization_size=0)),
        (ValueError, "one for each of 2 points", lambda: utils.sparse_quantize(points, labels=np.zeros(3))),
        (ValueError, "same number of columns", lambda: utils.batched_coordinates([points, points.T])),
        (
            ValueError,
            r"same lengths, got \[2\] and \[3\]",
            lambda: utils.sparse_collate([points], [points.T]),
        ),
        (ValueError, "over the limit of 1", lambda: utils.SparseCollation(1)([(points, points)])),
    ]:
        with pytest.raises(error, match=message):
            call()
