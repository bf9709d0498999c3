"""The front end: `.gq` text to formats and kernels, or to diagnostics. It needs neither torch nor TileLang."""

from garrison_dsl.language.catalog import LibraryEntry, library
from garrison_dsl.language.format_checks import check_format_at
from garrison_dsl.language.kernel_checks import check_kernel_at
from garrison_dsl.language.module import Module, load_module, loads_module, resolve
from garrison_dsl.language.parsing import parse
from garrison_dsl.language.printing import show_tree
from garrison_dsl.language.source import read_source

__all__ = [
    "LibraryEntry",
    "Module",
    "check_format_at",
    "check_kernel_at",
    "library",
    "load_module",
    "loads_module",
    "parse",
    "read_source",
    "resolve",
    "show_tree",
]
