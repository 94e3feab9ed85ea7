"""Replica-exchange molecular dynamics of alanine dipeptide in vacuum, with OpenMM and the Amber14 force field.

Each process keeps one temperature. After every round of dynamics, neighbours compare energies through the dataspace,
and swap their molecules by the Metropolis rule. Every random number follows from the rank and the round, and OpenMM's
reference platform is deterministic, so all copies of a process agree.
"""

import argparse
import math
import random

import numpy as np
import openmm
from openmm import app, unit

import covey

BOLTZMANN = 0.008314462618  # kJ/mol/K
REFERENCE = "Reference"

# The heavy atoms of an extended chain, in nanometres. Hydrogens and a minimisation come after.
RESIDUES = {
    "ACE": {"CH3": (0.000, 0.000, 0), "C": (0.125, 0.087, 0), "O": (0.118, 0.210, 0)},
    "ALA": {
        "N": (0.242, 0.022, 0),
        "CA": (0.370, 0.092, 0),
        "CB": (0.380, 0.180, 0.125),
        "C": (0.486, -0.007, 0),
        "O": (0.466, -0.128, 0),
    },
    "NME": {"N": (0.608, 0.047, 0), "C": (0.729, -0.034, 0)},
}


def build():
    """The molecule's forces as XML, and its positions at an energy minimum."""
    topology, positions = app.Topology(), []
    chain = topology.addChain()
    for name, atoms in RESIDUES.items():
        residue = topology.addResidue(name, chain)
        for atom, position in atoms.items():
            topology.addAtom(atom, app.Element.getBySymbol(atom[0]), residue)
            positions.append(openmm.Vec3(*position))
    topology.createStandardBonds()
    field, platform = app.ForceField("amber14-all.xml"), openmm.Platform.getPlatformByName(REFERENCE)
    model = app.Modeller(topology, positions * unit.nanometer)
    random.seed(0)  # Hydrogens start at random places.
    model.addHydrogens(field, platform=platform)
    system = field.createSystem(model.topology, constraints=app.HBonds)
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
    context.setPositions(model.positions)
    openmm.LocalEnergyMinimizer.minimize(context)
    return openmm.XmlSerializer.serialize(system), observe(context)[0]


def observe(context):
    state = context.getState(getPositions=True, getEnergy=True)
    positions = np.array(state.getPositions(asNumpy=True).value_in_unit(unit.nanometer))
    return positions, state.getPotentialEnergy().value_in_unit(unit.kilojoule_per_mole)


def advance(system, positions, temperature, steps, seed):
    integrator = openmm.LangevinMiddleIntegrator(temperature, 5.0, 0.002)
    integrator.setRandomNumberSeed(seed)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName(REFERENCE))
    context.setPositions(positions)
    context.setVelocitiesToTemperature(temperature, seed)
    integrator.step(steps)
    return observe(context)


def simulate(space, forces, positions, rounds, steps):
    """For each round, which molecule this temperature ended with, and its energy."""
    system = openmm.XmlSerializer.deserialize(forces)  # A spare gets this far, and waits in the next line.
    rank, size = space.rank, space.size
    temperatures = np.geomspace(300, 600, size).tolist()
    molecule, positions, history = space.restored or (rank, positions, [])
    for round in range(len(history), rounds):
        positions, energy = advance(system, positions, temperatures[rank], steps, 1 + round * size + rank)
        other = rank + 1 if (rank + round) % 2 == 0 else rank - 1
        if 0 <= other < size:
            space.put((round, rank), (molecule, positions, energy))
            theirs = space.get((round, other))
            gain = (1 / temperatures[rank] - 1 / temperatures[other]) * (energy - theirs[2]) / BOLTZMANN
            if random.Random(round * size + min(rank, other)).random() < math.exp(min(0, gain)):
                molecule, positions, energy = theirs
        history.append((molecule, energy))
        space.checkpoint((molecule, positions, history))
        if rank == 0:
            print(f"round {round + 1} of {rounds}", flush=True)
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4, help="temperatures, from 300 to 600 K")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--steps", type=int, default=500, help="of 2 fs, in each round")
    parser.add_argument("--replicas", type=int, default=1, help="copies of each process")
    parser.add_argument("--spares", type=int, default=0)
    parser.add_argument("--volunteers", metavar="DIR", help="run on the volunteers of this live run")
    args = parser.parse_args()
    with covey.connect(args.volunteers) if args.volunteers else covey.Ensemble() as ens:
        view = ens.options(replicas=args.replicas, spares=args.spares, site=args.volunteers and "volunteer")
        histories = view.group(simulate, args.size, *build(), args.rounds, args.steps).result()
    print("molecule and energy in kJ/mol, from cold to hot:")
    for row in zip(*histories, strict=True):
        print("   ".join(f"{molecule} {energy:11.6f}" for molecule, energy in row))
