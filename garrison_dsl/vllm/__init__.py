"""The vLLM plug-in. Only `config`, `methods` and `loading` import vLLM, so the rest also runs without it."""


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point `vllm.general_plugins`."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from garrison_dsl.vllm.config import GarrisonConfig
    from garrison_dsl.vllm.options import METHOD

    register_quantization_config(METHOD)(GarrisonConfig)
