import pytest
import torch

from points_kernels import boxes
from support import box_oracles
from support.box_oracles import BOX_KINDS, random_boxes
from support.clouds import assert_equal, batch_of, with_non_finite
from support.strategies import cloud_sizes, floats, for_all


@for_all(25)
def test_drawn_cases(case):
    batch_points, batch_boxes = case.batch(case.draw(cloud_sizes())), case.batch(case.draw(cloud_sizes(33)))
    scene = BOX_KINDS[case.one_of("random", "identical", "nested", "wound up", "spoilt")](len(batch_boxes))
    points = with_non_finite(len(batch_points)) * torch.tensor([6, 6, 2])
    points, scene = points.to(case.draw(floats)), scene.to(case.draw(floats))
    inside = box_oracles.holds(points, scene) & (batch_boxes[:, None] == batch_points)
    actual = boxes.points_in_boxes(
        case.put(points),
        case.put(scene),
        batch_points=case.put(batch_points),
        batch_boxes=case.put(batch_boxes),
    )
    assert_equal(actual, box_oracles.lowest(inside))


def test_many_boxes_of_every_size_far_out(device):
    scene, offset = random_boxes(600, spread=60.0), torch.tensor([7e5, 6.26e6, 0], dtype=torch.float64)
    scene[:, 2] = 0
    scene[:, :3] += offset
    scene[500, 3:5], scene[3, 0] = 40, 1e300
    points = offset + torch.rand(700, 3) * torch.tensor([60, 60, 1])
    expected = box_oracles.lowest(box_oracles.holds(points, scene))
    assert len(expected.unique()) > 100
    assert_equal(boxes.points_in_boxes(points.to(device), scene.to(device)), expected)


def test_faces_are_inside_and_padding_holds_nothing(device):
    scene = torch.tensor([[0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 4, 2, 6, 0]], device=device)
    points = torch.tensor([[0.0, 0, 0], [2, 1, 3], [-2, -1, -3], [2.000001, 0, 0], [0, 0, 3.000001]])
    assert boxes.points_in_boxes(points.to(device), scene).tolist() == [1, 1, 1, -1, -1]


@pytest.mark.parametrize(("scenes", "count", "each"), [(3, 50, 4), (2, 0, 4), (2, 5, 0), (0, 5, 4)])
def test_dense_indices_count_within_a_scene(device, scenes, count, each):
    points, dense = 3 * torch.rand(scenes, count, 3), random_boxes(scenes, each, spread=3.0)
    actual = boxes.points_in_boxes(points.to(device), dense.to(device))
    assert actual.shape == (scenes, count)
    for found, cloud, scene in zip(actual, points, dense, strict=True):
        assert_equal(found, box_oracles.lowest(box_oracles.holds(cloud, scene)))


def test_errors_name_the_argument():
    points, scene = torch.rand(4, 3), random_boxes(2)
    with pytest.raises(ValueError, match=r"points_in_boxes: boxes must have shape \[T, 7\], got \[1, 2, 7\]"):
        boxes.points_in_boxes(points, scene[None])
    with pytest.raises(ValueError, match="boxes must have no negative size"):
        boxes.points_in_boxes(points, -scene)
    with pytest.raises(ValueError, match="both batch_points and batch_boxes, or neither"):
        boxes.points_in_boxes(points, scene, batch_points=batch_of([4]))
