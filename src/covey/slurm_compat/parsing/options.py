"""Options as getopt_long reads them, and those that sbatch, salloc and srun share.

A grammar is written as words: `N,nodes=` takes a value, `nice?` may have one attached, and `H,hold` takes none.
"""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from covey.model.errors import unknown
from covey.slurm_compat.errors import SlurmError, Usage
from covey.slurm_compat.parsing import values

Word = tuple[str, str]
"""An argument, and where it stands: a script's line, a variable, or nothing for the command line."""

IGNORED = "COVEY_SBATCH_IGNORE"


class Option(NamedTuple):
    name: str
    value: str  # "=", "?" or ""
    effect: str  # "honoured", "noted" or "refused"


class Options(dict[str, str]):
    """Values by long name, as they were typed. An option without a value has the empty one."""

    def __init__(self) -> None:
        self.where: dict[str, str] = {}

    def put(self, name: str, value: str, where: str) -> None:
        self[name], self.where[name] = value, where

    def overlay(self, other: "Options") -> None:
        if other.keys() & MEMORY:
            for name in MEMORY:
                self.pop(name, None)
        self.update(other)
        self.where.update(other.where)

    def error(self, name: str, message: str, status: int = 1) -> SlurmError:
        return SlurmError(message, status, self.where.get(name, ""))


class Grammar:
    def __init__(self, honoured: str, noted: str = "", refused: str = "", status: int = 1, checked: bool = False):
        """`status` is the command's for bad usage. With `checked`, the values of job options are checked."""
        self._status, self._checks = status, _CHECKS if checked else {}
        self._long: dict[str, Option] = {}
        self._short: dict[str, Option] = {}
        for effect, words in {
            "refused": refused,
            "noted": noted,
            "honoured": f"{honoured} help usage V,version",
        }.items():
            for word in words.split():
                *aliases, name = word.rstrip("=?").split(",")
                option = Option(name, word[len(word.rstrip("=?")) :], effect)
                for each in (*aliases, name):
                    (self._short if len(each) == 1 else self._long)[each] = option

    def noted(self, options: Options) -> list[str]:
        return [name.lstrip("-") for name in options if name[0] == "-" or self._long[name].effect == "noted"]

    def wants_value(self, word: str) -> bool:
        """Whether the word after this one belongs to it."""
        if word.startswith("--"):
            option = self._long.get(word[2:]) or next(iter(self._fitting(word[2:])), None)
            return option is not None and option.value == "="
        valued = (at for at, letter in enumerate(word) if letter in self._short and self._short[letter].value)
        return next(valued, 0) == len(word) - 1 and word[-1] in self._short and self._short[word[-1]].value == "="

    def read(self, words: Iterable[Word], env: Mapping[str, str], mixed: bool = False) -> tuple[Options, list[Word]]:
        """The options, and the words from the first that is none. With `mixed`, options may follow such words."""
        options, others, rest = Options(), [], iter(words)
        ignored = env.get(IGNORED, "").replace(",", " ").split()
        for word, where in rest:
            if word == "--":
                break
            if word[:1] != "-" or word == "-":
                others.append((word, where))
                if not mixed:
                    break
            elif word[:2] == "--":
                name, equals, value = word[2:].partition("=")
                option = self._find(name, where, ignored)
                if equals and not option.value:
                    raise SlurmError(f"option '--{option.name}' doesn't allow an argument", self._status, where)
                self._take(options, option, value if equals else None, rest, where)
            else:
                for at, letter in enumerate(word[1:], 2):
                    if letter not in self._short:
                        raise SlurmError(f"invalid option -- '{letter}'", self._status, where)
                    option = _unless(ignored, self._short[letter])
                    self._take(options, option, word[at:] or None if option.value else None, rest, where)
                    if option.value:
                        break
        return options, [*others, *rest]

    def read_variables(self, env: Mapping[str, str], names: Mapping[str, str]) -> Options:
        """`names` gives the option that each variable stands for."""
        options = Options()
        for variable in names.keys() & env.keys():
            option, value = self._long[names[variable]], env[variable]
            if option.value == "=" and not value:
                continue
            if option.value != "=" and value.lower() in ("0", "no"):
                continue
            self._take(options, option, value if option.value == "=" else None, iter(()), variable)
        return options

    def _fitting(self, start: str) -> set[Option]:
        return {option for name, option in self._long.items() if name.startswith(start) and name not in _IN_FULL}

    def _find(self, name: str, where: str, ignored: list[str]) -> Option:
        if name in self._long or name in ignored:
            return _unless(ignored, self._long.get(name, Option(name, "?", "noted")))
        fitting = self._fitting(name)
        if len(fitting) == 1:
            return _unless(ignored, fitting.pop())
        if fitting:
            names = " ".join(sorted(f"'--{option.name}'" for option in fitting))
            raise SlurmError(f"option '--{name}' is ambiguous; possibilities: {names}", self._status, where)
        close = re.search(r'did you mean "(.*)"', unknown("option", name, self._long))
        way_out = f"did you mean '--{close[1]}'?" if close else f"if it is a site's plug-in, name it in {IGNORED}"
        raise SlurmError(f"unrecognized option '--{name}'; {way_out}", self._status, where)

    def _take(self, options: Options, option: Option, value: str | None, rest: Iterable[Word], where: str) -> None:
        name = option.name
        if name in ("help", "usage", "version"):
            own = sorted({each.name for each in self._long.values() if each.effect == "honoured"})
            raise Usage(None if name == "version" else [f"  --{each}" for each in own])
        if option.effect == "refused":
            way_out = f"remove it, or name it in {IGNORED} to run without it"
            raise SlurmError(f"covey does not support --{name}; {way_out}", 1, where)
        if value is None and option.value == "=":
            value = next((word for word, _ in rest), None)
            if value is None:
                raise SlurmError(f"option '--{name}' requires an argument", self._status, where)
        if value is not None and name in self._checks:
            check = self._checks[name]
            try:
                check(value)
            except (ValueError, OverflowError) as error:
                status = 1 if check is values.parse_count or name in ("gres", "hint") else 255
                raise SlurmError(f'Invalid --{name} specification "{value}": {error}', status, where) from None
        for opposite in _OPPOSITES.get(name, ()):
            options.pop(opposite, None)
        options.put(name, value or "", where)


def _unless(ignored: list[str], option: Option) -> Option:
    """One that is to be ignored gets a name that nothing looks for."""
    return Option(f"-{option.name}", option.value, "noted") if option.name in ignored else option


def typed(words: Iterable[str]) -> list[Word]:
    return [(word, "") for word in words]


def _one_of(pattern: str, expected: str) -> Callable[[str], object]:
    def check(text: str) -> None:
        if not re.fullmatch(pattern, text, re.IGNORECASE):
            raise ValueError(f"expected {expected}")

    return check


_FOREIGN = """
    extra= tres-bind= segment= stepmgr oom-kill-step? disable-dcgm disable-perfparanoid disable-turbomode gpu_cmode=
    gpu-power= perf? ear= ear-policy= ear-verbose= nvmps project= module=
"""
"""Options of later versions, and of sites' plug-ins."""

_IN_FULL = {word.rstrip("=?") for word in _FOREIGN.split()} | {"image", "uenv", "container-image", "container-mounts"}
"""These must not make an abbreviation ambiguous that Slurm takes."""

_MAIL = "none|begin|end|fail|requeue|all|invalid_depend|stage_out|time_limit(_[589]0)?|array_tasks"
MEMORY = frozenset({"mem", "mem-per-cpu", "mem-per-gpu"})
_OPPOSITES = {"requeue": ["no-requeue"], "no-requeue": ["requeue"], "oversubscribe": ["exclusive"]}
_CHECKS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(["ntasks", "cpus-per-task", "ntasks-per-node", "ntasks-per-gpu"], values.parse_count),
    **dict.fromkeys(["cpus-per-gpu", "mincpus"], values.parse_count),
    **dict.fromkeys(["gpus", "gpus-per-node", "gpus-per-task"], values.parse_gpus),
    **dict.fromkeys(MEMORY, values.parse_memory),
    **dict.fromkeys(["time", "time-min"], values.parse_limit),
    **dict.fromkeys(["begin", "deadline"], lambda text: values.parse_moment(text, time.time())),
    "nodes": values.parse_nodes,
    "gres": values.parse_gres,
    "signal": values.parse_warning,
    "nice": _one_of(r"[+-]?[0-9]{1,10}", "a whole number"),
    "relative": _one_of(r"[0-9]{1,9}", "a whole number"),
    "immediate": _one_of(r"[0-9]{1,9}", "seconds"),
    "open-mode": _one_of(r"[at].*", "append or truncate"),
    "exclusive": _one_of(r"user|mcs|topo|exclusive", "user, mcs or nothing"),
    "mail-type": _one_of(rf"(.*,)?({_MAIL})(,.*)?", "BEGIN, END, FAIL, ALL or NONE"),
    "hint": _one_of(
        r"((compute_bound|memory_bound|(no)?multithread),?)+", "compute_bound, memory_bound or multithread"
    ),
    "kill-on-invalid-dep": _one_of(r"yes|no", "yes or no"),
    "distribution": _one_of(r"(block|cyclic|\*|plane=[1-9][0-9]*)([:,].*)?|(no)?pack", "block, cyclic or plane=SIZE"),
}

SHAPE = """
    N,nodes= n,ntasks= c,cpus-per-task= tasks-per-node,ntasks-per-node= ntasks-per-tres,ntasks-per-gpu= mincpus=
    mem= mem-per-cpu= mem-per-gpu= gres= G,gpus= gpus-per-node= gpus-per-task= cpus-per-gpu= exclusive? O,overcommit
    w,nodelist= x,exclude= m,distribution= spread-job use-min-nodes
"""
"""What sizes a job or a step. Each part of a heterogeneous job has its own."""

_JOB = """
    J,job-name= t,time= time-min= b,begin= deadline= d,dependency= H,hold nice? workdir,D,chdir= signal= L,licenses=
    comment= Q,quiet v,verbose
"""
_STREAMS = "i,input= o,output= e,error= open-mode= export="
_NOTED = f"""
    A,account= p,partition= q,qos= C,constraint= prefer= cluster-constraint= cluster,M,clusters= reservation= wckey=
    mail-type= mail-user= mcs-label= acctg-freq= profile= power= priority= reboot delay-boot= k,no-kill? contiguous
    switches= network= tmp= hint= threads-per-core= cores-per-socket= sockets-per-node= ntasks-per-core=
    ntasks-per-socket= B,extra-node-info= S,core-spec= thread-spec= cpu-freq= gpu-freq= gpu-bind= mem-bind= gres-flags=
    s,oversubscribe propagate? wait-all-nodes= get-user-env? x11? {_FOREIGN}
"""
_REFUSED = """
    bb= bbf= container= container-image= container-mounts= image= uenv= uid= gid= F,nodefile= gpus-per-socket=
    tres-per-task=
"""

SBATCH = Grammar(
    f"{SHAPE} {_JOB} {_STREAMS} a,array= wrap= W,wait parsable test-only ignore-pbs kill-on-invalid-dep= export-file= "
    "h,help",
    f"{_NOTED} requeue no-requeue batch=",
    _REFUSED,
    status=255,
    checked=True,
)
SALLOC = Grammar(
    f"{SHAPE} {_JOB} no-shell I,immediate? h,help",
    f"{_NOTED} bell no-bell K,kill-command?",
    _REFUSED,
    status=255,
    checked=True,
)
SRUN = Grammar(
    f"{SHAPE} {_JOB} {_STREAMS} jobid= pack-group,het-group= exact overlap? whole mpi= l,label u,unbuffered multi-prog "
    "K,kill-on-bad-exit? r,relative= I,immediate? E,preserve-env pty W,wait= h,help",
    f"{_NOTED} cpu_bind,cpu-bind= accel-bind= X,disable-status quit-on-interrupt slurmd-debug= T,threads= "
    "msg-timeout= resv-ports? bcast? bcast-exclude= compress? send-libs? external-launcher",
    f"{_REFUSED} prolog= epilog= task-prolog= task-epilog= Z,no-allocate test-only",
    status=255,
    checked=True,
)


def variables_for(prefix: str, names: str, **others: str) -> dict[str, str]:
    """The variables that stand for options. Most are called as their option is."""
    plain = {prefix + name.upper().replace("-", "_"): name for name in names.split()}
    return plain | {prefix + variable: name for variable, name in others.items()}
