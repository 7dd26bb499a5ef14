"""Two gloo ranks under DistributedDataParallel, against one process on the joined batch."""

import pytest
import torch
from torch import multiprocessing

from support.ranks import CASES, run_rank, train, transformed
from support.scripts import fork_server


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    multiprocessing.start_processes(run_rank, (folder,), 2, start_method=fork_server().get_start_method())
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one_process(ranks, name):
    expected = train(name)
    for results in ranks:
        torch.testing.assert_close(results[name], expected)


def test_fused_norms_equal_plain_ones(ranks):
    for results in ranks:
        torch.testing.assert_close(*results["fused and plain"])
    torch.testing.assert_close(*(results["fused and plain"][0][0] for results in ranks))


def test_transforms_span_the_ranks(ranks):
    shares = zip(*(results["transformed"] for results in ranks), strict=True)
    torch.testing.assert_close([first + second for first, second in shares], transformed())


def test_only_the_process_group_is_pooled(ranks):
    for results in ranks:
        torch.testing.assert_close(results["alone"], torch.tensor([[-1.0], [1]]))


def test_half_sums_do_not_overflow(ranks):
    torch.testing.assert_close(torch.cat([r["half"] for r in ranks]), torch.tensor([-1, 1]).half())
