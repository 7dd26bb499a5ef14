"""The MinkowskiEngine layer against the original's recorded results and gradients."""

from pathlib import Path

import numpy as np
import pytest

from support.minkowski_cases import CASES, Run

TOLERANCE = 1e-4  # as a share of an array's largest recorded magnitude


@pytest.fixture(scope="module")
def records():
    cases = {}
    with np.load(Path(__file__).with_name("minkowski.npz")) as arrays:
        for key, array in arrays.items():
            name, label = key.split("|")
            cases.setdefault(name, {})[label] = array
    assert cases.keys() == CASES.keys()
    return cases


@pytest.mark.parametrize("name", CASES)
def test_a_recorded_case_holds(device, records, name):
    results = Run(name, device).results
    assert results.keys() == records[name].keys()
    for label, expected in records[name].items():
        actual = results[label]
        assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind), label
        if expected.dtype.kind == "f":
            assert abs(actual - expected).max() <= TOLERANCE * abs(expected).max(), label
        else:
            np.testing.assert_array_equal(actual, expected, label)
