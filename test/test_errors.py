"""A kernel's error has its documented type, however the kernel was reached and whichever torch carried it."""

import pytest
import torch

import points_kernels as pk
from points_kernels._core.errors import raise_as_documented


class Gather(torch.nn.Module):
    def forward(self, features, idx):
        return pk.gather_operation(features, idx)


def exported(*example):
    return torch.export.export(Gather(), example).module()


def compiled(*example):
    torch.compiler.reset()
    return torch.compile(Gather(), fullgraph=True, backend="aot_eager")


ROUTES = {
    "eager": lambda *example: Gather(),
    "vmap": lambda *example: lambda features, idx: torch.vmap(Gather())(features[None], idx[None]),
    "grad": lambda *example: torch.func.grad(lambda features, idx: Gather()(features, idx).sum()),
    "exported": exported,
    "compiled": compiled,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("route", ROUTES)
def test_an_index_out_of_range_is_a_value_error(route, mode):
    features, idx = torch.rand(1, 2, 5, requires_grad=True), torch.tensor([[0, 4]])
    call = ROUTES[route](features, idx)
    with mode(), pytest.raises(ValueError, match=r"^gather_operation: .*5"):
        call(features, idx + 1)


def test_in_inference_mode_too():
    with torch.inference_mode(), pytest.raises(ValueError, match=r"^gather_operation: .*5"):
        pk.gather_operation(torch.rand(1, 2, 5), torch.tensor([[5]]))


@pytest.mark.parametrize("create_graph", [False, True])
def test_in_a_backward_pass_too(create_graph):
    features, idx = torch.rand(1, 2, 5, requires_grad=True), torch.tensor([[0, 4]])
    loss = pk.gather_operation(features, idx).square().sum()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved + 9):
        loss = loss + pk.gather_operation(features, idx).sum()
    with pytest.raises(ValueError, match=r"got (9|13)"):
        torch.autograd.grad(loss, features, create_graph=create_graph)


TYPES = {
    "sparse convolution: an output coordinate is beyond int32": ValueError,
    "torch_cluster.knn: batch must be sorted": ValueError,
    "std::bad_alloc": MemoryError,
    "knn: CUDA out of memory. There is no room for a tensor of shape [9]": torch.OutOfMemoryError,
    "knn: out of memory for a tensor of shape [9]": RuntimeError,
    "knn: CUDA error: device-side assert triggered": RuntimeError,
    "voxelize: called a synchronizing CUDA operation, which is not allowed": RuntimeError,
    "points_kernels: this build of torch does not give its current CUDA stream": RuntimeError,
    "points_kernels::knn() Expected a value of type 'Tensor' for argument 'x'": RuntimeError,
    "CUDA error: an illegal memory access was encountered": RuntimeError,
}


@pytest.mark.parametrize("text", TYPES)
def test_the_text_alone_gives_the_type(text):
    error = RuntimeError(text)
    with pytest.raises(TYPES[text]) as caught:
        raise_as_documented(error)
        raise error
    assert (caught.type, str(caught.value)) == (TYPES[text], text)
