"""Running out of memory, in the form that batch-size finders and skip-this-batch handlers know."""

import pytest
import torch

import points_kernels as pk
from emulator import emulated
from points_kernels.sparse import Conv3d, ConvTranspose3d, SparseTensor
from support.clouds import voxel_coords

HUGE = 2**31 - 2
TOO_LARGE = {
    r"knn: .* a tensor of shape \[100000, 2147483646\]": lambda x: pk.knn(x, x, HUGE),
    "knn: .* a contiguous copy of x": lambda x: pk.knn(*[x[:1, :1].expand(2**24, 2**24)] * 2, 1),
}


@pytest.mark.parametrize("cause", TOO_LARGE)
def test_a_failed_allocation_is_torchs_out_of_memory_error(on_gpu, cause):
    with on_gpu() as gpu:
        x = torch.rand(100_000, 3, device=gpu.device)
        with pytest.raises(torch.OutOfMemoryError, match=cause) as caught:
            TOO_LARGE[cause](x)
        assert "CUDA out of memory." in str(caught.value)
        assert pk.knn(x[:5], x[:5], 1).idx.flatten().tolist() == [0, 1, 2, 3, 4]


def test_an_earlier_fault_is_not_called_out_of_memory():
    x = torch.rand(100_000, 3)
    with emulated(faulted=True), pytest.raises(RuntimeError, match=r"knn: CUDA error: .*faulted") as caught:
        pk.knn(x, x, HUGE)
    assert not isinstance(caught.value, torch.OutOfMemoryError) and "memory" not in str(caught.value)


def test_record_stream_reaches_every_tensor_that_a_later_layer_reads(monkeypatch):
    down, same, up = Conv3d(2, 2, 2, 2), Conv3d(2, 2), ConvTranspose3d(2, 2, 2, 2)

    def later_layers():
        return up(same(x)), down(x)

    def kept_by(outputs):
        """The maps that backward will read."""
        nodes = [out.feats.grad_fn for out in outputs] + [outputs[0].feats.grad_fn.next_functions[0][0]]
        saved = [tensor for node in nodes for tensor in node.saved_tensors if tensor is not None]
        return [tensor for tensor in saved if not tensor.is_floating_point()]

    recorded = {}
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda t, stream: recorded.update({t.data_ptr(): stream})
    )
    with emulated():
        x = down(SparseTensor(torch.rand(60, 2), voxel_coords(60, 4)))
        later_layers()
        x.record_stream("the stream")
        maps = kept_by(later_layers())
    assert len(maps) >= 3 * 6 and set(recorded.values()) == {"the stream"}
    assert {tensor.data_ptr() for tensor in [x.feats, *maps]} <= set(recorded)
