"""Calls an exported kernel with neither Garrison nor TileLang. First:

garrison compile examples/linear.gq --dims N=256,K=512 -o linear.so
python examples/call_exported.py ./linear.so
"""

import json
import sys
from pathlib import Path

import torch
import tvm_ffi

library = tvm_ffi.load_module(sys.argv[1])
manifest = json.loads(Path(sys.argv[1]).with_suffix(".json").read_text())
torch.set_default_device("cpu" if manifest["target"] == "cpu" else "cuda")
m, n, k = 16, manifest["static_sizes"]["N"], manifest["static_sizes"]["K"]

codes = torch.full((n, k // 2), 0x22, dtype=torch.uint8)  # every weight is 1
scales = torch.full((n, k // 32), 128, dtype=torch.uint8)  # times 2
x, y = torch.ones(m, k, dtype=torch.bfloat16), torch.empty(m, n, dtype=torch.bfloat16)
workspace = torch.empty(library["workspace_bytes"](m), dtype=torch.uint8)

if library["packed_bytes"]():
    packed = torch.empty(library["packed_bytes"](), dtype=torch.uint8)
    library["prepare"](codes, scales, packed)
    library["run"](x, y, packed, workspace)
else:
    library["run"](x, codes, scales, y, workspace)
print(y.unique().tolist())
