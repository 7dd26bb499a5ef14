"""Initialisation."""

from torch import Tensor, nn

__all__ = ["kaiming_normal_"]


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """For a `[volume, Cin, Cout]` kernel. A matrix is read as torch reads it, as `[Cout, Cin]`."""
    if tensor.dim() < 2:
        raise ValueError(f"kaiming_normal_: tensor must have two axes or more, got {tensor.dim()}")
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"kaiming_normal_: mode must be 'fan_in' or 'fan_out', got {mode!r}")
    if tensor.dim() == 2:
        fan_out, fan_in = tensor.shape
    else:
        fan_in, fan_out = (tensor.shape[0] * channels for channels in tensor.shape[1:3])
    fan = fan_in if mode.lower() == "fan_in" else fan_out
    gain = nn.init.calculate_gain(nonlinearity, a)  # type: ignore[arg-type]
    return nn.init.normal_(tensor, std=gain / fan**0.5)
