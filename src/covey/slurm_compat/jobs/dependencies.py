"""Turns the value of `--dependency` into the conditions that the root evaluates."""

import itertools
import re
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from covey.model.errors import InputError
from covey.model.start_conditions import parse_clauses
from covey.model.task_spec import Clauses, Condition
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.parsing.grammar import Options

# A client marks each `aftercorr` with a negative number of its own, which the root replaces with the array's id.
_aftercorr_marks = itertools.count(-1, -1)


def read_dependency(options: Options, jobs: JobTable, array_indices: Sequence[int]) -> Clauses:
    """Return what a job is to wait for. If it is an array, `array_indices` has the indices of its elements."""
    text = options.get("dependency", "").lower().replace("afterburstbuffer", "afterany")
    if text in ("", "0"):
        return ()
    if "?" in text:  # With both separators, Slurm needs any one of the conditions.
        text = text.replace(",", "?")
    jobs.refresh()
    try:
        clauses = parse_clauses(text, partial(_look_up, jobs), "afterany")
    except (InputError, SlurmError) as error:
        raise options.error("dependency", f"Job dependency problem: {error}") from None
    return tuple(tuple(_pair_elements(condition, jobs, array_indices) for condition in clause) for clause in clauses)


def _look_up(jobs: JobTable, job_spec: str) -> tuple[int, int] | None:
    """Return the first id and the number of the tasks that `job_spec` names.

    Return None for an unknown job, which Slurm takes for one that ended long ago.
    """
    spans = jobs.select(job_spec)
    job_id = int(re.split(r"[_+]", job_spec)[0])
    if len(spans) > 1 or job_id == 0:
        raise InputError(f'"{job_spec}" is not a job, an array or one of its elements')
    if not spans:
        return None
    [(first, end)] = spans
    return first, end - first


def _pair_elements(condition: Condition, jobs: JobTable, array_indices: Sequence[int]) -> Condition:
    """Make an `aftercorr` pair elements by their indices, as Slurm does, and not by their positions."""
    awaited = jobs.submission_of(condition.first) if condition.kind == "aftercorr" else None
    if not awaited:
        return condition
    awaited_indices = awaited.indices_in((condition.first, condition.first + condition.count))
    return replace(condition, pairs=_matching_runs(array_indices, awaited_indices), origin=next(_aftercorr_marks))


def _matching_runs(own: Sequence[int], other: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    """Return the runs over which two arrays have the same indices: a position in each array, and a length."""
    if own == other:
        return ((0, 0, len(own)),) if own else ()
    other_positions = {index: position for position, index in enumerate(other)}
    runs: list[tuple[int, int, int]] = []
    for own_position, index in enumerate(own):
        if index not in other_positions:
            continue
        if runs:
            own_start, other_start, length = runs[-1]
            if own_position == own_start + length and other_positions[index] == other_start + length:
                runs[-1] = (own_start, other_start, length + 1)
                continue
        runs.append((own_position, other_positions[index], 1))
    return tuple(runs)
