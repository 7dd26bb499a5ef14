"""`torch.nn.functional`, with a sparse tensor or a field as the first argument."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional

from ..._core.checks import Checker
from ...fusion.norm import call_norm
from ._tensor import TensorBase, check_tensor


def _on_features(name: str, *, loss: bool = False) -> Callable[..., Any]:
    """A loss gives a plain tensor. Any other function gives its result on the input's rows."""

    def function(input: TensorBase, *args: Any, **kwargs: Any) -> Any:
        features = check_tensor(Checker(name), "input", input).F
        result = call_norm(lambda: getattr(functional, name)(features, *args, **kwargs))
        return result if loss else input._like(result)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`torch.nn.functional.{name}` of the features."
    return function


alpha_dropout = _on_features("alpha_dropout")
batch_norm = _on_features("batch_norm")
celu = _on_features("celu")
dropout = _on_features("dropout")
elu = _on_features("elu")
gelu = _on_features("gelu")
glu = _on_features("glu")
gumbel_softmax = _on_features("gumbel_softmax")
hardshrink = _on_features("hardshrink")
hardsigmoid = _on_features("hardsigmoid")
hardswish = _on_features("hardswish")
hardtanh = _on_features("hardtanh")
leaky_relu = _on_features("leaky_relu")
linear = _on_features("linear")
log_softmax = _on_features("log_softmax")
logsigmoid = _on_features("logsigmoid")
normalize = _on_features("normalize")
prelu = _on_features("prelu")
relu = _on_features("relu")
relu6 = _on_features("relu6")
rrelu = _on_features("rrelu")
selu = _on_features("selu")
sigmoid = _on_features("sigmoid")
silu = _on_features("silu")
softmax = _on_features("softmax")
softmin = _on_features("softmin")
softplus = _on_features("softplus")
softshrink = _on_features("softshrink")
softsign = _on_features("softsign")
tanh = _on_features("tanh")
tanhshrink = _on_features("tanhshrink")
threshold = _on_features("threshold")

binary_cross_entropy = _on_features("binary_cross_entropy", loss=True)
binary_cross_entropy_with_logits = _on_features("binary_cross_entropy_with_logits", loss=True)
cross_entropy = _on_features("cross_entropy", loss=True)
hinge_embedding_loss = _on_features("hinge_embedding_loss", loss=True)
kl_div = _on_features("kl_div", loss=True)
l1_loss = _on_features("l1_loss", loss=True)
mse_loss = _on_features("mse_loss", loss=True)
multi_margin_loss = _on_features("multi_margin_loss", loss=True)
multilabel_margin_loss = _on_features("multilabel_margin_loss", loss=True)
multilabel_soft_margin_loss = _on_features("multilabel_soft_margin_loss", loss=True)
nll_loss = _on_features("nll_loss", loss=True)
poisson_nll_loss = _on_features("poisson_nll_loss", loss=True)
smooth_l1_loss = _on_features("smooth_l1_loss", loss=True)
soft_margin_loss = _on_features("soft_margin_loss", loss=True)
