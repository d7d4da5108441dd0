"""Compile every kernel to machine code, with no GPU, and print the bytes of shared memory that each needs.

python compile_kernels.py CAPABILITY DTYPE HEAD_SIZE WINDOW SOFT_CAP [VARIANTS]

With a last argument, attention also has sinks, chunks, an indexer, and values of 128 numbers.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from turngym.agents.kernels.cuda import attention_kernels as kernels
from turngym.agents.kernels.cuda import head, recurrent
from turngym.agents.model.recurrent import ScanInputs

TYPES = {
    "fp32": "scale sharpness",
    "i32": "words",
    "*i64": "targets dropped plan",
    "*i32": "tiles table spans ends positions",
    "*fp32": "lse delta d_q d_k d_v stats d_scores",
}


def shared_memory(kernel, constants, capability, dtype):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    types = {name: kind for kind, names in TYPES.items() for name in names.split()} | dict.fromkeys(
        constants, "constexpr"
    )
    signature = {name: types.get(name, "*fp32" if dtype == "float32" else "*bf16") for name in kernel.arg_names}
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert compiled.asm["cubin"]
    return compiled.metadata.shared


if __name__ == "__main__":
    capability, dtype, size, window, cap, *variants = sys.argv[1:]
    q, v = (torch.empty(1, heads, int(size), dtype=getattr(torch, dtype)) for heads in (14, 2))
    v, chunk, pooled = (v[..., :128], 8192, 4) if variants else (v, 0, 0)
    sizes = q, v, int(window), chunk, pooled, float(cap)
    jobs = [
        (kernels.forward, kernels.constants(*sizes) | ({} if variants else {"sinks": None, "dropped": None})),
        (kernels.backward, kernels.constants(*sizes, for_backward=True) | ({} if variants else {"dropped": None})),
        *((kernel, head.LAUNCH | {"V": 151936, "CAP": float(cap)}) for kernel in (head.forward, head.backward)),
    ]
    scan = recurrent.constants(ScanInputs(v, v, q, q[..., :1], q[..., 0]), delta=True)
    shared = [shared_memory(*job, int(capability), dtype) for job in jobs]
    print([*shared, shared_memory(recurrent.forward, scan, int(capability), "float32")])
