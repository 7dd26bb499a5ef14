"""A pytest plugin that keeps a fault on the GPU to the test that caused it.

An illegal access or a device assert surfaces at some later call, and then fails every call in its process.
"""

import os

import pytest
import torch

STOPPED = pytest.StashKey[bool]()


@pytest.fixture(autouse=True)
def wait_for_the_gpu(request):
    yield
    if request.node.get_closest_marker("gpu"):
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            request.config.stash[STOPPED] = True
            raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    result = yield
    if item.config.stash.get(STOPPED, False):
        if hasattr(item.config, "workerinput"):
            os._exit(1)  # xdist hands this worker's other tests to a new one
        item.session.shouldstop = (
            "a fault has stopped the GPU for this process; run with -n to go on past one"
        )
    return result
