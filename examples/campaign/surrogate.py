"""A small neural network that predicts an ordering's energy from its pairs of gold atoms."""

import copy

import torch
from alloy import SHELLS, count_pairs

_SCALE = 100  # The network works in units of 10 meV.


def _features(orderings):
    return torch.tensor([count_pairs(gold) for gold in orderings], dtype=torch.float32) / 10


def train(energies, earlier=None):
    """Return a model of these energies. Training goes on from an earlier model, if there is one."""
    torch.manual_seed(0)
    if earlier:
        model = copy.deepcopy(earlier)  # It is shared with other tasks.
    else:
        model = torch.nn.Sequential(torch.nn.Linear(len(SHELLS), 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    inputs = _features(energies)
    targets = _SCALE * torch.tensor(list(energies.values()))[:, None]
    for _ in range(300):
        model.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        with torch.no_grad():
            for weights in model.parameters():
                weights -= 0.1 * weights.grad
    return model


def predict(model, gold):
    """Return the energy per atom, in eV, that the model expects of an ordering."""
    with torch.no_grad():
        return model(_features([gold])).item() / _SCALE
