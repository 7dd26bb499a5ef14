import pytest
import torch

from emulator import emulated
from points_kernels import curve_codes
from support.clouds import assert_equal


def interleaved(cell, bits):
    return int("".join(str(value >> bit & 1) for bit in reversed(range(bits)) for value in cell), 2)


def hilbert_cell(code, bits):
    """Skilling's inverse transform, from a position on the curve to its cell."""
    digits = format(code ^ code >> 1, f"0{3 * bits}b")
    cell = [int(digits[axis::3], 2) for axis in range(3)]
    for bit in range(1, bits):
        below = (1 << bit) - 1
        for axis in 2, 1, 0:
            if cell[axis] >> bit & 1:
                cell[0] ^= below
            else:
                differing = (cell[0] ^ cell[axis]) & below
                cell[0] ^= differing
                cell[axis] ^= differing
    return cell


def test_codes_at_full_width(device):
    cells = torch.cat(
        [torch.randint(2**21, (300, 3)), torch.cartesian_prod(*[torch.tensor([0, 2**21 - 1])] * 3)]
    )
    assert curve_codes(cells.to(device)).tolist() == [interleaved(cell, 21) for cell in cells.tolist()]
    assert [
        hilbert_cell(code, 21) for code in curve_codes(cells.to(device), "hilbert").tolist()
    ] == cells.tolist()


@pytest.mark.parametrize("bits", [4, 5, 21])
def test_the_hilbert_curve_visits_each_cell_once_and_never_jumps(device, bits):
    cells = torch.cartesian_prod(*[torch.arange(16, dtype=torch.uint8)] * 3)
    codes, order = curve_codes(cells.to(device), "hilbert", bits=bits).cpu().sort()
    assert_equal(codes, torch.arange(16**3))
    assert (cells[order].long().diff(dim=0).abs().sum(1) == 1).all()


@pytest.mark.parametrize(("bits", "clouds"), [(None, 2**15), (3, 7), (21, 1)])
def test_with_a_batch_codes_sort_by_cloud_first(device, bits, clouds):
    width = bits or 16
    cells, batch = torch.randint(2**width, (50, 3)), torch.randint(clouds, (50,), dtype=torch.int32)
    cells[0], batch[0] = 2**width - 1, clouds - 1
    codes = curve_codes(cells.to(device), bits=bits, batch=batch.to(device))
    pairs = zip(batch.tolist(), cells.tolist(), strict=True)
    assert codes.tolist() == [cloud << 3 * width | interleaved(cell, width) for cloud, cell in pairs]


def test_no_cells(device):
    assert_equal(curve_codes(torch.empty(0, 3, dtype=torch.int32, device=device)), torch.empty(0).long())


CELL = torch.tensor([[1, 2, 3]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: curve_codes(-CELL), ValueError, r"coords must be from 0 to 2097151 .* got \(-1, -2, -3\)"),
        (lambda: curve_codes(CELL * 2**20, "hilbert"), ValueError, "coords must be from 0 to 2097151"),
        (lambda: curve_codes(CELL, bits=1), ValueError, "coords must be from 0 to 1 "),
        (lambda: curve_codes(CELL, bits=22), ValueError, "bits must be at most 21, got 22"),
        (lambda: curve_codes(CELL, batch=-CELL[:, 0]), ValueError, "batch must be from 0 to 32767 .*got -1"),
        (lambda: curve_codes(CELL, bits=21, batch=CELL[:, 0]), ValueError, "batch must be .* 0 with 21 bits"),
        (lambda: curve_codes(CELL, batch=CELL[0]), ValueError, r"batch must have shape \[1\]"),
        (lambda: curve_codes(CELL, "peano"), ValueError, "order must be one of 'z', 'hilbert'"),
        (lambda: curve_codes(CELL[:, :2]), ValueError, r"coords must have shape \[N, 3\]"),
        (lambda: curve_codes(CELL.float()), TypeError, "coords must have one of the dtypes"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=f"curve_codes: {message}"):
        call()


def test_a_gpu_refuses_a_cell_outside_the_grid():
    with emulated(), pytest.raises(RuntimeError, match="coords must be from 0"):
        curve_codes(-CELL)
