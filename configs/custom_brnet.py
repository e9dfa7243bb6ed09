"""A small ReAGF-BRNet on your own scans and boxes. docs/custom-data.md describes the folder.

python train.py --config=configs/custom_brnet.py --config.data.root=DIR
"""

from ml_collections import ConfigDict

from pointformers.configs import rooms_brnet
from pointformers.configs.parts.custom import on_own_scans, small_with_head_of


def get_config() -> ConfigDict:
    return on_own_scans(small_with_head_of(rooms_brnet.get_config()))
