"""The surrogate as an actor. Only its worker imports PyTorch, and the simulations that call it do not."""

import copy

import torch

import covey


class Judge:
    def __init__(self, model):
        self.model = copy.deepcopy(model).double()

    @covey.batched(size=64)
    def energy(self, all_pairs):
        """Return the energy per atom, in eV, for each ordering's pairs. The scales are those of surrogate.py."""
        with torch.no_grad():
            energies = self.model(torch.tensor(all_pairs, dtype=torch.float64) / 10) / 100
        # The last bits of a matrix product depend on the size of the batch, and must not steer a simulation.
        return energies.round(decimals=9).flatten().tolist()
