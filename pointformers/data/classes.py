"""The benchmarks' classes in label order, with the mean box sizes that VoteNet published."""

# Name, NYU40 id and full size. "showercurtrain" is spelt as in the benchmark's files.
_SCANNET = (
    ("cabinet", 3, (0.769667, 0.811602, 0.925737)),
    ("bed", 4, (1.876858, 1.842560, 1.193157)),
    ("chair", 5, (0.613280, 0.614861, 0.718270)),
    ("sofa", 6, (1.395501, 1.512155, 0.834436)),
    ("table", 7, (0.979496, 1.067515, 0.632969)),
    ("door", 8, (0.531663, 0.595558, 1.750015)),
    ("window", 9, (0.962471, 0.724623, 1.148187)),
    ("bookshelf", 10, (0.832219, 1.049094, 1.687566)),
    ("picture", 11, (0.211322, 0.420616, 0.537285)),
    ("counter", 12, (1.444007, 1.897083, 0.269857)),
    ("desk", 14, (1.029426, 1.404080, 0.875543)),
    ("curtain", 16, (1.376641, 0.655218, 1.681313)),
    ("refrigerator", 24, (0.665082, 0.711119, 1.298853)),
    ("showercurtrain", 28, (0.419992, 0.379069, 1.751397)),
    ("toilet", 33, (0.593596, 0.591249, 0.739190)),
    ("sink", 34, (0.508676, 0.506561, 0.301362)),
    ("bathtub", 36, (1.151153, 1.054630, 0.497068)),
    ("garbagebin", 39, (0.475353, 0.492495, 0.580212)),
)
SCANNET_CLASSES = tuple(name for name, _, _ in _SCANNET)
SCANNET_NYU40_IDS = tuple(nyu40 for _, nyu40, _ in _SCANNET)
SCANNET_SIZES = tuple(size for _, _, size in _SCANNET)

_SUNRGBD = {
    "bed": (2.114256, 1.620300, 0.927272),
    "table": (0.791118, 1.279516, 0.718182),
    "sofa": (0.923508, 1.867419, 0.845495),
    "chair": (0.591958, 0.552978, 0.827272),
    "toilet": (0.699104, 0.454178, 0.756250),
    "desk": (0.695190, 1.346299, 0.736364),
    "dresser": (0.528526, 1.002642, 1.172878),
    "night_stand": (0.500618, 0.632163, 0.683424),
    "bookshelf": (0.404671, 1.071108, 1.688889),
    "bathtub": (0.765840, 1.398258, 0.472728),
}
SUNRGBD_CLASSES = tuple(_SUNRGBD)
SUNRGBD_SIZES = tuple(_SUNRGBD.values())
