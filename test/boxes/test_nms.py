import math

import pytest
import torch

from points_kernels import boxes
from support import box_oracles
from support.box_oracles import BOX_KINDS, random_boxes
from support.clouds import assert_equal, batch_of
from support.strategies import cloud_sizes, floats, for_all


@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.5])
def test_matches_shapely(device, threshold):
    scene, scores = random_boxes(80, spread=12.0), torch.rand(80)
    expected = box_oracles.greedy(box_oracles.overlap(scene, scene, "iou_bev") > threshold, scores)
    assert 1 < len(expected) < 80
    assert_equal(boxes.nms(scene.to(device), scores.to(device), threshold), expected)


@for_all(25)
def test_agrees_with_iou_even_at_the_threshold(case):
    batch = case.batch(case.draw(cloud_sizes(33)))
    scene = BOX_KINDS[case.one_of(*BOX_KINDS)](len(batch)).to(case.draw(floats))
    scores, threshold = torch.randint(4, batch.shape).to(case.draw(floats)), case.one_of(0, 1 / 3, 0.5, 1)
    suppresses = (boxes.iou_bev(scene, scene) > threshold) & (batch[:, None] == batch)
    actual = boxes.nms(case.put(scene), case.put(scores), threshold, batch=case.put(batch))
    assert_equal(actual, box_oracles.greedy(suppresses, scores))


def test_a_chain_through_several_tiles(device):
    """Each box overlaps only the next, so every verdict rests on all those before it."""
    chain = torch.tensor([0.0, 0, 0, 4, 2, 1, 0]).repeat(2100, 1)
    chain[:, 0] = torch.arange(2100)
    kept = boxes.nms(
        chain.to(device), torch.zeros(2100, device=device), 0.5, batch=batch_of([1, 2099]).to(device)
    )
    assert_equal(kept, torch.tensor([0, *range(1, 2100, 2)]))


def test_a_crowd_whose_scenes_straddle_tiles(device):
    batch = batch_of([700, 0, 1400, 30])
    scene, scores = random_boxes(len(batch), spread=25.0).float(), torch.rand(len(batch))
    actual = boxes.nms(scene.to(device), scores.to(device), 0.2, batch=batch.to(device)).cpu()
    # Only in greedy suppression is a box kept exactly if no better, kept box suppresses it.
    kept = scene[actual].to(device)
    rivals = (boxes.iou_bev(kept, scene.to(device)).cpu() > 0.2) & (batch[actual, None] == batch)
    beaten = (rivals & (scores[actual, None] > scores)).any(0)
    assert_equal(actual.sort().values, (~beaten).nonzero()[:, 0])
    assert (scores[actual].diff() <= 0).all()


def test_dense_scenes_are_padded(device):
    scenes, scores = random_boxes(3, 20).to(device), torch.rand(3, 20).to(device)
    for row, scene, own in zip(boxes.nms(scenes, scores, 0.1), scenes, scores, strict=True):
        kept = boxes.nms(scene, own, 0.1).tolist()
        assert row.tolist() == kept + [-1] * (20 - len(kept))


@pytest.mark.parametrize(
    ("scores", "order"),
    [
        (torch.tensor([math.nan, -math.inf, 0.0, -0.0, math.inf]), [4, 2, 3, 1, 0]),
        (torch.tensor([0, 255, 7, 7, 1], dtype=torch.uint8), [1, 2, 3, 4, 0]),
        (torch.tensor([-(2**63), 2**60, 2**60 + 1, 0, -1]), [2, 1, 3, 4, 0]),
    ],
)
def test_ranking(scores, order):
    assert boxes.nms(torch.zeros(5, 7), scores, 0.5).tolist() == order


def test_errors_name_the_argument():
    scene, scores = random_boxes(3), torch.rand(3)
    with pytest.raises(ValueError, match=r"nms: scores must have shape \[3\], got \[2\]"):
        boxes.nms(scene, scores[:2], 0.5)
    with pytest.raises(ValueError, match="boxes must have no negative size"):
        boxes.nms(-scene, scores, 0.5)
    with pytest.raises(ValueError, match="threshold must be at least 0, got nan"):
        boxes.nms(scene, scores, math.nan)
    with pytest.raises(ValueError, match="batch is for packed boxes"):
        boxes.nms(scene[None], scores[None], 0.5, batch=batch_of([3]))
    for batch in [0, 0, 0, 0], [0, -1, 0]:
        with pytest.raises(ValueError, match="batch"):
            boxes.nms(scene, scores, 0.5, batch=torch.tensor(batch))


def test_labels_may_come_in_any_order(device):
    scene, scores, labels = random_boxes(80, spread=6.0), torch.rand(80), torch.randint(3, (80,)) * 5
    suppresses = (box_oracles.overlap(scene, scene, "iou_bev") > 0.1) & (labels[:, None] == labels)
    actual = boxes.nms(scene.to(device), scores.to(device), 0.1, batch=labels.to(device))
    assert_equal(actual, box_oracles.greedy(suppresses, scores))
