from ..._torchsparse.nn_utils import fapply, get_kernel_offsets

__all__ = ["fapply", "get_kernel_offsets"]
