"""The base class of the structures that covey sends between processes and stores in journals."""

from typing import dataclass_transform

from msgspec import Struct


@dataclass_transform(frozen_default=True)  # Type checkers do not know that msgspec passes `frozen` on.
class Data(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """An immutable structure that is encoded as an array, so the order of its fields counts and their names do not.

    The garbage collector does not track it, so it must never be part of a reference cycle.
    """
