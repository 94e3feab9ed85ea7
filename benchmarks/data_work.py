"""The functions that every contestant runs in the rows with data."""

import importlib
import os
import time

import numpy

_inherited = None


def load(module):
    """Import a module, and keep the worker long enough for the next call to go to another."""
    importlib.import_module(module)
    time.sleep(0.02)
    return os.getpid()


def sum_part(array, part, parts):
    size = len(array) // parts
    return float(array[part * size : (part + 1) * size].sum())


def fill(size, value):
    return numpy.full(size, float(value))


def advance(array):
    return array + 1


def predict(forest, sample):
    return float(forest.predict([sample])[0])


def factor(block):
    return numpy.linalg.cholesky(block)


def solve(diagonal, block):
    from scipy.linalg import solve_triangular

    return solve_triangular(diagonal, block.T, lower=True, check_finite=False).T


def update(block, left, right):
    return block - left @ right.T


def inherit(value):
    """Keep a value in this worker of a ProcessPoolExecutor, as its initializer."""
    global _inherited
    _inherited = value


def call_on_inherited(function, *args):
    return function(_inherited, *args)


class Holder:
    """A Ray actor that unpickles a value once, and then runs functions on it."""

    def keep(self, value):
        self.value = value

    def call(self, function, *args):
        return globals()[function](self.value, *args)

    def load(self, module):
        return load(module)
