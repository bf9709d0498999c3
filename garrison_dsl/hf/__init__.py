"""Garrison in transformers. Importing this registers the quantization method `garrison`."""

from garrison_dsl.checkpoints.extras import require
from garrison_dsl.errors import error

_version = require("transformers", "garrison_dsl.hf").__version__
if tuple(map(int, _version.split(".")[:2])) < (5, 19):
    raise error(f"garrison_dsl.hf needs transformers 5.19 or later, not {_version}", "pip install -U transformers")

from garrison_dsl.hf.config import GarrisonConfig  # noqa: E402
from garrison_dsl.hf.quantizer import attach  # noqa: E402

__all__ = ["GarrisonConfig", "attach"]
