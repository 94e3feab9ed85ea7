"""The shell script that an MPI launcher starts as each rank. It takes that rank's share and runs the program."""

import shlex
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from covey.executors.environment import ALL_MASKS, gpu_mask, share_of
from covey.executors.mpi.rank_failures import run_and_mark_failure
from covey.model.nodes import Capacity, Hardware
from covey.model.task_spec import GangMember


class _RankShare(NamedTuple):
    """What one rank has of its node."""

    variables: dict[str, str]
    cpus: tuple[int, ...]


def rank_script(
    argv: list[str],
    gang: Sequence[GangMember],
    rank_expression: str,
    exports: dict[str, str],
    own_variables: dict[str, str | None],
    pin: bool,
    marks_failure: bool,
) -> str:
    """Return the script, as one line. The gang is in the order in which the MPI launcher numbers its ranks.

    Every rank gets `exports`. `own_variables` are those that the task sets or unsets itself, which outrank a share's.
    The script becomes the program, unless it `marks_failure`; see rank_failures.py.
    """
    # The argv goes inside the script, because MPI launchers give a meaning of their own to a lone colon.
    steps = [f"set -- {shlex.join(argv)}"]
    if any(member.vendor for member in gang):
        # srun sets every vendor's mask, to all the GPUs on the host.
        masks = [name.decode() for name in ALL_MASKS]
        steps.append(f"unset {' '.join(masks)}")
        exports = exports | {name: value for name in masks if (value := own_variables.get(name)) is not None}
    steps += _export(exports)

    ranks_by_step: dict[str, list[str]] = {}
    shares = [share for member in gang for share in _shares(member)]
    for rank, share in enumerate(shares):
        ranks_by_step.setdefault(_take(share, own_variables, pin), []).append(str(rank))
    if len(ranks_by_step) == 1:
        steps += ranks_by_step.keys()
    else:
        cases = " ".join(f"{'|'.join(ranks)}) {step};;" for step, ranks in ranks_by_step.items())
        steps.append(f"case {rank_expression} in {cases} esac")
    steps.append(run_and_mark_failure('"$@"', rank_expression) if marks_failure else 'exec "$@"')
    return "; ".join(steps)


def _take(share: _RankShare, own_variables: Container[str], pin: bool) -> str:
    """Return the shell commands that take this share, and leave the program's argv in "$@"."""
    variables = {name: value for name, value in share.variables.items() if name not in own_variables}
    taskset = f"taskset -c {','.join(map(str, share.cpus))} " if pin and share.cpus else ""
    return "; ".join([*_export(variables), f'set -- {taskset}"$@"'])


def _export(variables: dict[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def _shares(member: GangMember) -> Iterator[_RankShare]:
    """Yield the share of each rank on one member's node."""
    gpu_names = tuple(dict.fromkeys(member.gpus))
    gpus = tuple(gpu_names.index(name) for name in member.gpus)
    hardware = Hardware(Capacity(member.cores), (), gpu_names, member.vendor)
    for rank in range(member.ranks):
        mask = gpu_mask(hardware, share_of(gpus, rank, member.ranks))
        variables = {name.decode(): value.decode() for name, value in mask.items()}
        variables["OMP_NUM_THREADS"] = str(max(1, member.cores // member.ranks))
        yield _RankShare(variables, share_of(member.cpus, rank, member.ranks))
