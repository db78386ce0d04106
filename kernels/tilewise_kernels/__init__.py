"""The operations that models are built from. Each picks its fastest path for the device it is given."""

from tilewise_kernels.activations import ACTIVATIONS, finish, gated_activation
from tilewise_kernels.cpu import has_fast_bfloat16
from tilewise_kernels.cutoff import cutoff
from tilewise_kernels.dispatch import agree, takes_triton
from tilewise_kernels.kv_cache import KVCache
from tilewise_kernels.linear import PackedWeight, linear, pack_weight
from tilewise_kernels.llvm.ahead import compile_common
from tilewise_kernels.llvm.tape import NotRecordable, Tape, Tapes
from tilewise_kernels.norm import add_rms_norm, layer_norm, rms_norm
from tilewise_kernels.packed import packed_attention
from tilewise_kernels.paged import PagedBatch, paged_attention, rotate_and_attend
from tilewise_kernels.patches import patchify
from tilewise_kernels.resizing import Pixels, resize
from tilewise_kernels.rotary import Rotation, rotate, rotation
from tilewise_kernels.transfer import upload
from tilewise_kernels.work import decode_plan_size

__all__ = [
    "ACTIVATIONS",
    "KVCache",
    "NotRecordable",
    "PackedWeight",
    "PagedBatch",
    "Pixels",
    "Rotation",
    "Tape",
    "Tapes",
    "add_rms_norm",
    "agree",
    "compile_common",
    "cutoff",
    "decode_plan_size",
    "finish",
    "gated_activation",
    "has_fast_bfloat16",
    "layer_norm",
    "linear",
    "pack_weight",
    "packed_attention",
    "paged_attention",
    "patchify",
    "resize",
    "rms_norm",
    "rotate",
    "rotate_and_attend",
    "rotation",
    "takes_triton",
    "upload",
]
