"""A few steps of SGD, as a check of a model's gradients."""

import torch


def assert_trains(model, loss_of, steps=3):
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.02), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = loss_of()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    for name, parameter in model.named_parameters():
        assert parameter.grad.dtype == parameter.dtype, name
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any(), name
