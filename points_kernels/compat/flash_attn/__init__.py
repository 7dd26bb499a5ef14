"""The six attention calls of flash-attn 2."""

from .._aliases import bind_aliases
from .._common.left_out import left_out
from ._calls import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

flash_attn_with_kvcache = left_out("flash_attn.flash_attn_with_kvcache", "call `flash_attn_func`")

__version__ = "2.8.3"

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

bind_aliases("flash_attn")
