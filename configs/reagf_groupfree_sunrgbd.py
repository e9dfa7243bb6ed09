"""ReAGF-Group-Free on SUN RGB-D. Published: 62.9 mAP@0.25, 45.7 mAP@0.5.

python train.py --config=configs/reagf_groupfree_sunrgbd.py --config.data.root=DIR

Group-Free's code trains and scores on enlarged boxes, and this recipe on the true ones, so the
figures are not comparable. docs/reagformer.md has the switches.
"""

from ml_collections import ConfigDict

from pointformers.configs.parts.detection import groupfree, reagformer, sunrgbd


def get_config() -> ConfigDict:
    return groupfree(sunrgbd(), reagformer())
