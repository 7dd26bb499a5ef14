import pytest
import torch
from torch.testing import assert_close

from points_kernels.compat.knn_cuda import KNN, knn
from support.clouds import assert_equal


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dims", [2, 3, 12])
def test_equals_a_sort_of_all_distances(device, transposed, dims):
    ref, query = (torch.rand(2, count, dims, dtype=torch.float64, requires_grad=True) for count in (40, 9))
    dist, idx = (ref[:, None] - query[:, :, None]).norm(dim=3).float().topk(4, largest=False)
    turn = (lambda tensor: tensor) if transposed else (lambda tensor: tensor.mT)
    found = KNN(4, transpose_mode=transposed)(turn(ref).to(device), turn(query).to(device))
    assert_close(found[0].cpu(), turn(dist))
    assert_equal(found[1], turn(idx))
    assert all(result.is_contiguous() and not result.requires_grad for result in found)  # callers use `view`
    assert_equal(knn(ref[0].T.to(device), query[0].T.to(device), 4)[1], idx[0].T)


def test_a_non_finite_query_finds_row_zero_at_nan():
    dist, idx = knn(torch.rand(3, 5), torch.full((3, 1), torch.nan), 2)
    assert dist.isnan().all() and not idx.any()


def test_refuses_more_neighbours_than_points():
    with pytest.raises(ValueError, match="k must be at most the 5 points of ref, got 6"):
        KNN(6)(torch.rand(1, 3, 5), torch.rand(1, 3, 2))
