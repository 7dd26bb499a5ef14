"""How far beyond a box's four sides the original still counts a point as inside."""

MARGIN = 1e-5
DATA_PREPARATION_MARGIN = 1e-2  # in `points_in_boxes_cpu` alone
