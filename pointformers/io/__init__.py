"""Point cloud and label files."""

from pointformers.io.ply import read_ply, write_ply
from pointformers.io.points import PointCloud, read_points

__all__ = ["PointCloud", "read_ply", "read_points", "write_ply"]
