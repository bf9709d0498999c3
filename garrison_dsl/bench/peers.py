"""Other ways to do a workload."""

from __future__ import annotations

import importlib
import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from garrison_dsl.bench import ggml
from garrison_dsl.bench.humming import humming_layer
from garrison_dsl.bench.workloads import Workload
from garrison_dsl.tensors import QuantizedTensor

Layer = Callable[..., Callable[[], Tensor]]  # does what is not timed for these inputs, and returns the rest


@dataclass(frozen=True)
class Peer:
    name: str
    package: str
    layer: Callable[[Any, Any, Any], Layer]  # of a workload, and of its weights as stored and in bfloat16
    tolerance: float = 0.02  # of its output's relative error, which includes any quantizing of its own
    is_quantized: bool = True
    own_version: Callable[[], str] | None = None  # where no package need be installed
    is_dependent: bool = False  # it is timed with programmatic dependent launch

    @property
    def version(self) -> str:
        own = self.own_version() if self.own_version else f"{self.package} {importlib.metadata.version(self.package)}"
        return f"{own}, with dependent launch" if self.is_dependent else own


def peers_for(workload: Workload, device: torch.device) -> list[Peer]:
    on_cuda = device.type == "cuda"
    peers = []
    if on_cuda:
        peers += [PEERS[name] for name in workload.peers]
        if workload.is_held_to_sm80:  # no other peer can be
            peers = [
                replace(each, name="Humming for SM80", is_dependent=False) for each in peers if each.name == "Humming"
            ]
    elif workload.form == "rounded":
        peers += [PEERS["ggml"], PEERS["ggml repacked"]] if device.type == "cpu" else []
    elif workload.form == "linear":
        peers.append(PEERS["TorchAO"])
    if workload.form not in ("experts", "accumulate", "quantizing"):
        is_alike = workload.weights == "bfloat16"
        peers.append(Peer("cuBLAS bf16" if on_cuda else "torch bf16", "torch", _dense, is_quantized=is_alike))
    return peers


def _dense(workload: Workload, w: QuantizedTensor, dense: Tensor) -> Layer:
    weights = dense.clone()

    def gated(x: Tensor) -> Tensor:
        gate, up = (x @ weights.T).chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    forms = {
        "linear": partial(torch.nn.functional.linear, weight=weights),
        "rounded": partial(torch.nn.functional.linear, weight=weights),
        "input_grad": lambda x: x @ weights,
        "gated": gated,
        "transposed": lambda x: x.T @ weights.T,
        "weight_grad": lambda x: x.T @ weights,
        "low_rank": lambda x, d, up: (x @ weights.T).addmm_(d, up.T),
    }
    return lambda x, **others: partial(forms[workload.form], as_bfloat16(x), **others)


def as_bfloat16(x: Tensor | QuantizedTensor) -> Tensor:
    return x.dequantize().bfloat16() if isinstance(x, QuantizedTensor) else x


def _unsigned_codes(w: QuantizedTensor) -> Tensor:
    """The weights' signed 4-bit codes with 8 added, one in each byte."""
    pairs = w.fields["q"].view(torch.uint8) ^ 0x88
    return torch.stack([pairs & 15, pairs >> 4], -1).view(w.shape)


def _torch_int4(workload: Workload, w: QuantizedTensor, dense: Tensor) -> Layer:
    codes, scales = _unsigned_codes(w), w.fields["s"].T
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales_and_offsets = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()
    return lambda x: partial(torch._weight_int4pack_mm, x, packed, w.shape[1] // len(scales), scales_and_offsets)


def _gemlite(workload: Workload, w: QuantizedTensor, dense: Tensor) -> Layer:
    helper, settings = importlib.import_module("gemlite.helper"), {"device": w.device, "dtype": torch.bfloat16}
    codes, scales = w.fields["q"].view(torch.uint8).clone(), w.fields["s"].clone()
    if workload.weights == "mxfp4":
        layer = helper.A16W4_MXFP(**settings).from_packed_weights(codes, scales)
    elif workload.weights == "nvfp4":
        layer = helper.A16W4_NVFP(**settings).from_packed_weights(codes, scales=scales, meta_scale=1 / w.fields["g"])
    else:
        layer = helper.A16W4_HQQ_INT(**settings).from_weights(_unsigned_codes(w), scales, torch.full_like(scales, 8))
    return lambda x: partial(layer, x)


def _bitsandbytes(workload: Workload, w: QuantizedTensor, dense: Tensor) -> Layer:
    library = importlib.import_module("bitsandbytes")
    codes, state = library.functional.quantize_4bit(dense, blocksize=64, quant_type="nf4")
    if workload.form == "input_grad":  # what its backward pass does
        return lambda x: lambda: x @ library.functional.dequantize_4bit(codes, state)
    return lambda x: partial(library.matmul_4bit, x, codes, state)


def _scaled_mm(workload: Workload, w: QuantizedTensor, dense: Tensor) -> Layer:
    codes, scales = w.fields["q"].clone().T, w.fields["s"].clone()

    def layer(x: QuantizedTensor) -> Callable[[], Tensor]:
        own = x.fields["s"]
        # Block scales of the activations are wanted with the rows innermost.
        both = (own[:, None], scales[None]) if scales.dim() == 1 else (own.T.contiguous().T, scales.T)
        return partial(torch._scaled_mm, x.fields["q"], codes, *both, out_dtype=torch.bfloat16)

    return layer


def _ggml(repacked: bool, workload: Workload, w: QuantizedTensor, dense: Tensor) -> Layer:
    return ggml.ggml_layer(workload.weights, w, repacked)


def _deep_gemm(workload: Workload, w: QuantizedTensor, dense: Tensor) -> Layer:
    """It wants scales that vary by row with the rows innermost, and adds to `c` in place."""
    library, codes, scales = importlib.import_module("deep_gemm"), w.fields["q"].clone(), w.fields["s"].clone()
    library._C.set_pdl(True)
    aligned = library.get_mn_major_tma_aligned_tensor

    def layer(x: QuantizedTensor, c: Tensor | None = None) -> Callable[[], Tensor]:
        if c is None:
            y = torch.empty(x.shape[0], w.shape[0], dtype=torch.bfloat16, device=w.device)
            operands, options = ((codes, scales), y), {"compiled_dims": "nk"}
        else:
            y = c.clone()
            operands, options = ((codes, aligned(scales)), y), {"c": y, "recipe": (1, 1, 128), "compiled_dims": "mn"}
        multiply = partial(library.fp8_gemm_nt, (x.fields["q"], aligned(x.fields["s"])), *operands, **options)
        return lambda: (multiply(), y)[1]

    return layer


def _torchao(workload: Workload, w: QuantizedTensor, dense: Tensor) -> Layer:
    def module(name: str) -> Any:
        return importlib.import_module(f"torchao.{name}")

    int4 = torch.int4  # pyrefly: ignore[missing-attribute]
    makers: dict[str, Callable[[], Any]] = {
        "int4_group": lambda: module("quantization").IntxUnpackedToInt8Tensor.from_hp(dense, [1, 128], int4),
        "mxfp4": lambda: module("prototype.mx_formats.mx_tensor").MXTensor.to_mx(dense, torch.float4_e2m1fn_x2, 32),
        "nvfp4": lambda: module("prototype.mx_formats.nvfp4_tensor").NVFP4Tensor.to_nvfp4(dense),
        "bnb4": lambda: module("quantization.quantize_.workflows.nf4.nf4_tensor").to_nf4(dense),
        "fp8_row": lambda: module("quantization").Float8Tensor.from_hp(dense),
        "fp8_block": lambda: module("quantization").Float8Tensor.from_hp(dense),
    }
    weights = makers[workload.weights]()
    if workload.weights == "mxfp4":  # its MX tensors have no linear for 16-bit activations
        return lambda x: partial(lambda rows: rows @ weights.dequantize(torch.bfloat16).T, as_bfloat16(x))
    return lambda x: partial(torch.nn.functional.linear, as_bfloat16(x), weights)


PEERS = {
    peer.name: peer
    for peer in (
        Peer("Humming", "humming-kernels", humming_layer, 0.2, is_dependent=True),
        Peer("torch int4", "torch", _torch_int4),
        Peer("GemLite", "gemlite", _gemlite, 0.05),
        Peer("bitsandbytes", "bitsandbytes", _bitsandbytes, 0.05),
        Peer("_scaled_mm", "torch", _scaled_mm),
        Peer("DeepGEMM", "sgl-deep-gemm", _deep_gemm, is_dependent=True),
        Peer("TorchAO", "torchao", _torchao, 0.2),
        Peer("ggml", "llama-cpp-python", partial(_ggml, False), own_version=ggml.version),
        Peer("ggml repacked", "llama-cpp-python", partial(_ggml, True), own_version=ggml.version),
    )
}
