"""The torch_scatter layer under torch.compile and TorchScript."""

import io

import pytest
import torch

from points_kernels.compat import torch_scatter as ts

X = torch.tensor([[1.0, 8], [3, 2], [5, 4]])
INDEX = torch.tensor([0, 0, 2])
SUMS, MEANS, MAXIMA = [[4, 10], [0, 0], [5, 4]], [[2, 5], [0, 0], [5, 4]], [[3, 8], [0, 0], [5, 4]]


def test_compiles_whole():
    def pool(x, index):
        sums, means = (reduce(x, index, 0, dim_size=3) for reduce in (ts.scatter_add, ts.scatter_mean))
        return sums, means, ts.scatter_max(x, index, 0)[0]

    compiled = torch.compile(pool, fullgraph=True, backend="aot_eager")
    assert [part.tolist() for part in compiled(X, INDEX)] == [SUMS, MEANS, MAXIMA]
    with pytest.raises(RuntimeError, match="index must be at least 0"):
        compiled(X, INDEX - 1)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_code_calls_it_and_saves():
    def pool(x: torch.Tensor, index: torch.Tensor, indptr: torch.Tensor):
        sums = torch.zeros(3, 2)
        ts.scatter_add(x, index, 0, out=sums)  # whose result nothing reads
        means = ts.scatter(x, index, 0, dim_size=3, reduce="mean")
        return sums, means, ts.scatter_max(x, index, dim=0)[0], ts.segment_csr(x, indptr)

    file, x = io.BytesIO(), X.clone().requires_grad_()
    torch.jit.save(torch.jit.script(pool), file)
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    for _ in range(3):  # it is optimised after the first calls
        results = scripted(x, INDEX, torch.tensor([0, 2, 2, 3]))
        assert [part.tolist() for part in results] == [SUMS, MEANS, MAXIMA, SUMS]
    assert torch.autograd.grad(results[1].sum(), x)[0].tolist() == [[0.5, 0.5], [0.5, 0.5], [1, 1]]
