"""What programs written for a GPU do. `run --cpu` starts this with the names of some cases, or with none."""

import io
import json
import os
import pickle
import sys
import threading
import traceback
import warnings
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn


def factories():
    x = torch.ones(2)
    for device in ("cuda", "cuda:1", torch.device("cuda", 0), 0):
        made = [torch.zeros(2, device=device), torch.as_tensor([0.0, 0], device=device)]
        made += [torch.zeros_like(x, device=device), x.new_zeros(2, device=device)]
        made += [x.new(2, device=device).zero_()]
        made += [(x - 1).to(device), (x - 1).to(device=device), (x - 1).to(device, torch.float32, True)]
        assert all(torch.equal(tensor, torch.zeros(2)) for tensor in made)
        assert nn.Linear(2, 2, device=device).to(device).cuda(device)(x.cuda(device)).is_cpu
    assert x.to("meta").is_meta and x.to(torch.int8).dtype == torch.int8 and x.to(x.double()).itemsize == 8
    assert torch.ones(2, pin_memory=True).pin_memory().cuda(non_blocking=True).tolist() == [1, 1]
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


def default_devices():
    with torch.device("cuda"):
        assert torch.ones(1).is_cpu
    with torch.device("meta"):
        assert torch.ones(1).is_meta and nn.Linear(1, 1).weight.is_meta
    assert nn.LazyLinear(2).cuda().to("cuda")(torch.ones(3)).shape == (2,)


def typed_constructors():
    assert torch.cuda.IntTensor(2, 3).zero_().dtype == torch.int32
    assert torch.cuda.FloatTensor([1, 2]).type("torch.cuda.LongTensor").dtype == torch.int64
    assert torch.ones(1).type(torch.cuda.HalfTensor).type() == "torch.HalfTensor"
    torch.set_default_tensor_type("torch.cuda.FloatTensor")


def checkpoints():
    for zipped in (True, False):
        file = io.BytesIO()
        with patch("torch.serialization.location_tag", lambda storage: "cuda:3"):
            torch.save({"w": torch.arange(3.0)}, file, _use_new_zipfile_serialization=zipped)
        assert b"cuda:3" in file.getvalue()
        for place in (None, "cuda", torch.device("cuda:0"), {"cuda:3": "cuda:0"}, lambda s, tag: s.cuda()):
            file.seek(0)
            assert torch.load(file, map_location=place, weights_only=zipped)["w"].tolist() == [0, 1, 2]


def integer_histograms():
    labels = torch.tensor([0, 2, 2, -1]).cuda()
    for counts in torch.histc(labels, bins=3, min=0, max=2), labels.histc(3, 0, 2):
        assert counts.dtype == torch.int64 and counts.tolist() == [1, 0, 2]


def mixed_precision():
    model, x = nn.Linear(2, 2).cuda(), torch.ones(2).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        assert model(x).dtype == torch.bfloat16 and torch.is_autocast_enabled()
        assert torch.get_autocast_dtype("cuda") == torch.bfloat16
        with torch.autocast("cuda"):
            assert model(x).dtype == torch.bfloat16
        with torch.cuda.amp.autocast(enabled=False):
            assert model(x).dtype == torch.float32
    with torch.amp.autocast(device_type="cuda"):
        assert model(x).dtype == torch.float16
        assert torch.dot(model(x), x).dtype == model(x).softmax(0).dtype == (model(x) ** 2).dtype == x.dtype
        assert torch.full((2,), 6e4).half().sum() == 12e4 and x.sum(0, dtype=torch.int8).dtype == torch.int8
    for scaler in torch.cuda.amp.GradScaler(4.0), torch.amp.GradScaler(init_scale=4.0):
        assert scaler.scale(x).tolist() == [4, 4]

    class Widened(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with torch.cuda.amp.autocast():
        assert Widened.apply(x.half()).dtype == torch.float32


def questions_about_the_gpu():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1 and torch.cuda.current_device() == 0
    assert torch.cuda.get_device_properties(0).name == torch.cuda.get_device_name() == "CPU"
    x = torch.ones(1).cuda()
    assert x.is_cuda and x.is_contiguous() and x.is_cuda
    assert not (x.is_cuda or x.is_cuda)
    assert ("GPU's way" if x.is_cuda else "CPU's way") == "CPU's way"
    if not x.is_cuda:
        raise RuntimeError(f"{x.device} is not supported")
    if x.is_cuda:
        raise RuntimeError("only the CPU is supported")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()), torch.cuda.Stream():
        start.record()
        torch.cuda.synchronize()
        end.record()
    assert start.elapsed_time(end) > 0 and torch.cuda.max_memory_allocated() == 0
    assert torch.cuda.memory_summary() == "" and torch.cuda.initial_seed() == torch.initial_seed()


def random_numbers():
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    torch.manual_seed(1)
    state, drawn = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(state)
    assert drawn.equal(torch.rand(3)) and drawn.equal(torch.rand(3, generator=generator, device="cuda"))


def threads_and_loaders():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1, device="cuda")))
    thread.start()
    thread.join()
    assert next(iter(torch.utils.data.DataLoader(made, pin_memory=True))).tolist() == [[1]]
    assert nn.DataParallel(nn.Identity().cuda(), device_ids=[0])(made[0]) is made[0]


def torchscript():
    @torch.jit.script
    def shifted(x: torch.Tensor) -> torch.Tensor:
        return torch.ones(2, device=x.device) + torch.arange(2).to(x.device) + torch.tensor([1.0])

    assert shifted(torch.zeros(1).cuda()).tolist() == [2, 3]


def what_is_not_served_says_so():
    try:
        torch.cuda.cudart()
    except RuntimeError as error:
        assert "`run --cpu` has no stand-in" in str(error)
    else:
        raise AssertionError


QUICK = [name for name, value in list(globals().items()) if getattr(value, "__module__", "") == __name__]
if not hasattr(torch.jit, "load"):  # torch has retired TorchScript
    QUICK.remove("torchscript")


def compiled():
    import points_kernels as pk

    def step(x):
        with torch.autocast("cuda", torch.bfloat16):
            y = (x.cuda() @ torch.eye(2, device="cuda")).pow(1)
            y = y.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled() else -y
        y = y.to("cuda", torch.float32) + x.new_ones(1, device="cuda") + torch.tensor(1.0, device=x.device)
        return pk.scatter(y, torch.zeros(2, dtype=torch.long, device="cuda:0"), 1, "sum")

    x = torch.full((2, 2), 1.0, requires_grad=True)
    out = torch.compile(step, fullgraph=True)(x)
    assert out.tolist() == [[6, 6]] and torch.autograd.grad(out.sum(), x)[0].tolist() == [[1, 1], [1, 1]]

    def narrowed(x):
        return pk._core.dtypes.autocast(x), x.to(torch.get_autocast_dtype("cuda"))

    narrowed = torch.compile(narrowed, fullgraph=True, backend="eager")
    assert [y.dtype for y in narrowed(x)] == [torch.float32, torch.float16]
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast("cuda", dtype):
            assert [y.dtype for y in narrowed(x)] == [dtype, dtype]


def _on_gpu(batch):
    return torch.tensor(batch, device="cuda")


def _rank(rank, store):
    dist.init_process_group("NCCL", f"file://{store}", rank=rank, world_size=2)
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    torch.cuda.set_device(rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(rank), [rank], output_device=rank)
    [x] = torch.utils.data.DataLoader([2.0 * rank], collate_fn=_on_gpu, num_workers=1)
    model(x).backward()
    dist.barrier(dist.new_group(backend="nccl"), device_ids=[rank])
    assert model.module.weight.grad.item() == 1
    _synchronised_batch_norm(rank)
    dist.destroy_process_group()


def _synchronised_batch_norm(rank):
    torch.manual_seed(0)
    x, grad, own = (
        torch.randn(5, 3, 2, requires_grad=True),
        torch.randn(5, 3, 2),
        slice(rank * 2, rank * 3 + 2),
    )
    whole, shared = nn.BatchNorm1d(3), nn.SyncBatchNorm(3)
    expected, out = whole(x), nn.parallel.DistributedDataParallel(shared, [rank])(x[own])
    torch.testing.assert_close((out, shared.state_dict()), (expected[own], whole.state_dict()))
    [ours], [theirs] = torch.autograd.grad(out, x, grad[own]), torch.autograd.grad(expected, x, grad)
    torch.testing.assert_close(ours[own], theirs[own])


def ranks():
    torch.multiprocessing.spawn(_rank, (os.path.abspath("store"),), nprocs=2)


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*(CUDA|accelerator)", UserWarning, append=True)
    failures = {}
    for name in sys.argv[1:] or QUICK:
        try:
            globals()[name]()
        except Exception:
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))
