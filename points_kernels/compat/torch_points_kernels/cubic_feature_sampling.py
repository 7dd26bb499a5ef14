from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import distance_dtype
from ...ops.grid import check_cubes, cubic_feature_sampling, sample_cubes

__all__ = ["CubicFeatureSamplingFunction", "cubic_feature_sampling"]


class CubicFeatureSamplingFunction:
    @staticmethod
    def apply(ptcloud: Tensor, cubic_features: Tensor, neighborhood_size: int = 1) -> Tensor:
        """`cubic_feature_sampling` at points that are already in grid units."""
        reach = check_cubes(Checker("cubic_feature_sampling"), ptcloud, cubic_features, neighborhood_size)
        return sample_cubes(ptcloud.to(distance_dtype(ptcloud)), cubic_features, reach)
