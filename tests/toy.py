"""The toy model, x = theta + noise of sd 0.1, whose posterior is known."""

import warnings

import torch

from sbitool import SNPE, BoxUniform, SbiWarning


def box(dim=2, low=-2.0, high=2.0):
    return BoxUniform(torch.full((dim,), low), torch.full((dim,), high))


def simulator(theta):
    return theta + 0.1 * torch.randn_like(theta)


def pairs(count, dim=2, low=-2.0, high=2.0):
    theta = low + (high - low) * torch.rand(count, dim)
    return theta, simulator(theta)


def briefly(inference, epochs=2, **options):
    """Train for a few epochs, without the warnings that this earns."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training (was cut short|learned nothing)", SbiWarning)
        return inference.train(max_num_epochs=epochs, **options)


def trained(prior, theta, x, epochs=2, **options):
    inference = SNPE(prior, show_progress_bars=False, **options).append_simulations(theta, x)
    briefly(inference, epochs)
    return inference


def tensors_of(module):
    return [*module.parameters(), *module.buffers()]
