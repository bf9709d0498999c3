"""The `garrison` command: one module for each subcommand. Only those that compute import torch or TileLang."""

from garrison_dsl.cli.entry import main

__all__ = ["main"]
