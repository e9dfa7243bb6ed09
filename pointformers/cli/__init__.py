"""The `pointformers` command."""

from pointformers.cli.main import main, program

__all__ = ["main", "program"]
