"""Geometry on points and boxes, usable under `jit`, `vmap` and `shard_map`."""

from pointformers.ops.ball import ball_query
from pointformers.ops.box_geometry import (
    box_corners,
    count_points_in_boxes,
    enclosing_boxes,
    points_in_boxes,
)
from pointformers.ops.grouping import group
from pointformers.ops.interpolation import blend, interpolate, interpolation_weights
from pointformers.ops.iou import box_iou, paired_box_iou
from pointformers.ops.neighbours import knn
from pointformers.ops.sampling import farthest_point_sample
from pointformers.ops.suppression import nms

__all__ = [
    "ball_query",
    "blend",
    "box_corners",
    "box_iou",
    "count_points_in_boxes",
    "enclosing_boxes",
    "farthest_point_sample",
    "group",
    "interpolate",
    "interpolation_weights",
    "knn",
    "nms",
    "paired_box_iou",
    "points_in_boxes",
]
