"""The same as `pointformers eval`."""

import sys

from pointformers.cli import program

if __name__ == "__main__":
    sys.exit(program("eval"))
