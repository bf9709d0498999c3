"""The settings that each library writes. Each is either read by its scheme, or cannot change what a weight's codes
stand for: it says which layers are quantized, how they were calibrated, which kernel runs them, or what is done to
activations. Any other setting gets a warning.
"""

from __future__ import annotations

from garrison_dsl.checkpoints.settings import Settings


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMMON = _names("quant_method dequantize modules_to_not_convert modules_to_convert ignore ignored_layers")

# GPTQModel writes these for GPTQ, AWQ and FP8 alike.
_GPTQMODEL = COMMON | _names("""
    method bits group_size desc_act sym lm_head dynamic format checkpoint_format pack_dtype meta activation
    adapter rotation is_marlin_format
""")

# AutoRound adds these to the folders that it writes in GPTQ's or AWQ's name.
_AUTO_ROUND = _names("""
    provider autoround_version data_type scale_dtype amp batch_size dataset iters lr minmax_lr nsamples seqlen
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps low_gpu_mem_usage
    block_name_to_quantize to_quant_block_names quant_block_list backend
    static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity
""")

# In transformers, the config of AWQ inherits from that of GPTQ.
GPTQ = (_GPTQMODEL | _AUTO_ROUND) | _names("""
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware mse tokenizer pad_token_id
    model_name_or_path model_file_base_name model_seqlen module_name_preceding_first_block cache_block_outputs
    modules_in_block_to_quantize max_input_length use_cuda_fp16 use_exllama disable_exllama exllama_config
""")

AWQ = GPTQ | _names("""
    w_bit q_group_size zero_point version do_fuse fuse_max_seq_len modules_to_fuse
""")

AUTO_ROUND = (COMMON | _AUTO_ROUND) | _names("""
    packing_format extra_config bits group_size sym act_bits act_data_type act_dynamic act_group_size act_sym
""")

FP8 = _GPTQMODEL | _names("""
    fmt scale_fmt expert_dtype weight_block_size weight_scale_method weight_scale_semantics
    activation_scheme activation_scale_ub kv_cache_scheme
""")

MODELOPT = COMMON | _names("""
    quant_algo group_size quantized_layers has_zero_point pre_quant_scale exclude_modules config_groups
    kv_cache_quant_algo kv_cache_scheme producer quant_library
""")

COMPRESSED = COMMON | _names("""
    format config_groups sparsity_config transform_config moe_sparsity_config quantization_status version
    kv_cache_scheme global_compression_ratio run_compressed use_optimized_inference
""")
COMPRESSED_GROUP = _names("targets format weights input_activations output_activations")
COMPRESSED_WEIGHTS = _names("""
    num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype zp_dtype
    observer observer_kwargs
""")

BITSANDBYTES = COMMON | _names("""
    load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit
    bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_quant_storage bnb_4bit_compute_dtype
    llm_int8_threshold llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
""")
BITSANDBYTES_STATE = _names("quant_type blocksize dtype shape nested_blocksize nested_dtype nested_offset")

MLX = _names("mode bits group_size")


def check_gptqmodel(config: Settings, known: frozenset[str]) -> None:
    """Checks the settings of the whole model, and those that `dynamic` gives to some layers."""
    for each in (config, *config.section("dynamic").sections()):
        each.choice("is_marlin_format", (False,), False)
        each.choice("pack_dtype", ("int32",), "int32")
        each.choice("data_type", ("int",), "int")
        for key in ("adapter", "rotation"):
            if each.get(key):
                raise each.refuse(key, "null")
        each.warn_of_others(known)
