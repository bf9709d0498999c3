"""What `from_pretrained` is asked to quantize, or what a saved model says is quantized already."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from garrison_dsl.checkpoints import saved
from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.errors import error
from garrison_dsl.nn.formats import activation_format, format_from, format_in
from garrison_dsl.tensors import Format
from garrison_dsl.tensors.encoding import assignments


@register_quantization_config(saved.METHOD)
class GarrisonConfig(QuantizationConfigMixin):
    """Quantizes linear layers and experts as they load. `skip` names those to leave, by default the output head."""

    quant_method: Any = saved.METHOD

    def __init__(
        self, format: Format | str, activations: Format | str | None = None, skip: Sequence[str] | None = None
    ) -> None:
        self.format = format_from(format)
        assignments(self.format._ir)  # refuses a format that has no encode
        self.activations = None if activations is None else activation_format(activations)
        skip = [skip] if isinstance(skip, str) else skip
        if skip is not None and not (isinstance(skip, Sequence) and all(isinstance(name, str) for name in skip)):
            raise error(f"skip cannot be {skip!r}", 'give a list of names, such as ["lm_head", "layers.0"]')
        self.skip = None if skip is None else list(skip)

    def to_dict(self) -> dict[str, Any]:
        formats = {"format": self.format, "activations": self.activations}
        records = {key: format and saved.stored_record(format) for key, format in formats.items()}
        return {"quant_method": saved.METHOD, "version": saved.VERSION, **records, "skip": self.skip}

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        settings = Settings(config_dict, "config.json", "quantization_config.")
        saved.check_version(settings)
        if "format" in config_dict:
            activations = config_dict.get("activations") and format_in(config_dict["activations"])
            config = GarrisonConfig(format_in(config_dict["format"]), activations, config_dict.get("skip"))
        else:
            config = SavedConfig(settings)
        return (config, kwargs) if return_unused_kwargs else config


class SavedConfig(QuantizationConfigMixin):
    """The `quantization_config` of a saved model."""

    quant_method: Any = saved.METHOD

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.settings.values)


# Given a config for a model that is quantized already, transformers warns if their classes have one name, else fails.
SavedConfig.__name__ = GarrisonConfig.__name__
