"""The same as `pointformers train`."""

import sys

from pointformers.cli import program

if __name__ == "__main__":
    sys.exit(program("train"))
