"""Makes values of the libraries that scientists use. Run as a program, it prints their fingerprints."""

import dataclasses
import enum
import json
import sys
import warnings

import numpy as np
import pandas as pd
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from sklearn import ensemble, gaussian_process, linear_model, model_selection, neighbors, pipeline, preprocessing, svm

from covey.files.fingerprints import fingerprint


class Phase(enum.Enum):
    SOLID = 1
    LIQUID = 2


@dataclasses.dataclass(frozen=True)
class Setting:
    phase: Phase
    tags: frozenset


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))

    def forward(self, x):
        return self.layers(x)


def ignore(module, args):
    pass


def samples(n):
    """Each value depends on `n`, and on nothing else."""
    warnings.simplefilter("ignore")
    torch.manual_seed(n)
    random = np.random.default_rng(n)
    x, y = random.normal(size=(40, 2)), random.normal(size=40)
    net = Net()
    net.register_forward_pre_hook(ignore)
    optimiser = torch.optim.Adam(net.parameters())
    net(torch.tensor(x, dtype=torch.float32)).square().sum().backward()
    optimiser.step()
    padded = np.empty(3, np.dtype([("a", "u1"), ("b", "f8")], align=True))
    padded["a"], padded["b"] = n, 0
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(seed=n)
    atoms.set_constraint(FixAtoms([0]))
    computed = atoms.copy()
    computed.calc = EMT()
    computed.get_potential_energy()
    frame = pd.DataFrame({"x": [n, 2.0], "word": ["a", None], "kind": pd.Categorical(["u", "v"])})
    frame["count"] = pd.array([None, 1], "Int64")
    frame["time"] = pd.date_range("2020", periods=2, tz="UTC")
    models = {
        "forest": ensemble.RandomForestRegressor(3, random_state=0),
        "boosting": ensemble.HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=2, random_state=0),
        "process": gaussian_process.GaussianProcessRegressor(),
        "neighbours": neighbors.KNeighborsRegressor(algorithm="kd_tree"),
        "pipeline": pipeline.make_pipeline(preprocessing.StandardScaler(), svm.SVR()),
        "search": model_selection.GridSearchCV(linear_model.Ridge(), {"alpha": [1, 2]}, cv=2),
    }
    return {
        "array": x.T[:, ::2],
        "padded": padded,
        "extended": np.array([n], np.longdouble) / 3,
        "masked": np.ma.masked_equal([1, 2], n),
        "generator": random,
        "tensor": torch.rand(4, 3).T[1:],
        "bfloat": torch.rand(3).bfloat16(),
        "sparse": torch.eye(n + 1).to_sparse(),
        "net": net,
        "weights": net.state_dict(),
        "optimiser": optimiser,
        "atoms": atoms,
        "computed": computed,
        "frame": frame,
        "series": frame.set_index(["word", "kind"])["x"],
        "setting": {Setting(Phase(n), frozenset("abc")), "d", ("e", 1)},
        **{name: model.fit(x, y) for name, model in models.items()},
    }


def digests(values):
    return {name: fingerprint(value)[0] for name, value in values.items()}


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    from files import samples as module

    module.samples(2)  # This moves the libraries' counters on, and leaves other bytes in free memory.
    print(json.dumps(module.digests(module.samples(1))))
