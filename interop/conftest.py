import pytest
import torch


@pytest.fixture(autouse=True)
def repeatable() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # spconv's CPU kernels give wrong rows with more
