"""The method `garrison` as vLLM's configuration sees it. Every vLLM process imports this, so it imports little."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from garrison_dsl.errors import error
from garrison_dsl.vllm.options import METHOD

_LOAD_FORMATS = ("auto", "hf", "safetensors")


class GarrisonConfig(QuantizationConfig):
    """It holds nothing, because `gq.checkpoints` reads the checkpoint's own config."""

    def get_name(self) -> Any:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> GarrisonConfig:
        return cls()

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None) -> Any:
        """Another library's checkpoint is claimed only when the user asks for that."""
        return METHOD if user_quant == METHOD else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from garrison_dsl.vllm import loading, methods

        _check_supported(get_current_vllm_config())
        loading.install()
        return methods.method_for(layer)


def _check_supported(config: Any) -> None:
    if (load_format := config.load_config.load_format) not in _LOAD_FORMATS:
        message = f"--quantization {METHOD} reads the checkpoint itself, so it cannot use --load-format {load_format}"
        raise error(message, "leave that option out")
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise error(f"--quantization {METHOD} cannot offload weights to the host", "leave the offloading options out")
    if config.model_config.quantization_config is not None:
        fix = "give Garrison's settings in --additional-config"
        raise error(f"--quantization {METHOD} does not read --quantization-config", fix)
