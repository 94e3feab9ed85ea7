"""Mocks of qsub, qstat, qdel, pbsdsh and the mpiexec of PALS, as far as their manuals say and covey needs, over SSH.

The first argument is the program to be. There is one job, which is kept in the folder $PBS_HOME.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

program = sys.argv.pop(1)
home = Path(os.environ["PBS_HOME"])
parser = argparse.ArgumentParser(program, allow_abbrev=False)
ID = "12.server"


def start(host, env, words, **streams):
    """Like PBS, SSH passes on no input, directory or environment of its own accord."""
    line = shlex.join(["exec", "env", "-i", *(f"{name}={value}" for name, value in env.items()), *words])
    return subprocess.Popen(["ssh", "-n", host, line], **streams)


def qsub():
    for flag in "NrjoSWl":
        parser.add_argument(f"-{flag}", action="append")
    parser.add_argument("-f", action="store_true")
    asked = dict(item.split("=", 1) for item in parser.parse_args().l)
    count, *chunk = asked["select"].split(":")
    hosts = [f"n{number + 1}" for number in range(int(count))]
    (home / "nodes").write_text("".join(f"{host}\n" * int(chunk[0].removeprefix("mpiprocs=")) for host in hosts))
    (home / "script").write_text(f"echo $$ > {home}/pid\n{sys.stdin.read()}")
    fields = {"job_state": "R", "stime": time.ctime(), "exec_host": "+".join(f"{host}/0" for host in hosts)}
    fields["exec_vnode"] = "+".join(f"({host}:{':'.join(chunk[1:])})" for host in hosts)
    fields |= {f"Resource_List.{name}": value for name, value in asked.items()}
    (home / "record").write_text(f"Job Id: {ID}\n" + "".join(f"    {k} = {v}\n" for k, v in fields.items()))
    env = {"PBS_JOBID": ID, "PBS_NODEFILE": home / "nodes", "PBS_O_WORKDIR": os.getcwd()}
    start(
        hosts[0],
        env,
        ["/bin/sh", "-c", f"/bin/bash {home}/script; : >{home}/ended"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    print(ID)


def qstat():
    record = (home / "record").read_text()
    print(record.replace("= R\n", "= F\n") if "ended" in os.listdir(home) else record)


def qdel():
    start("n1", {}, ["/bin/sh", "-c", f"kill $(cat {home}/pid)"], stderr=subprocess.DEVNULL).wait()


def pbsdsh():
    parser.add_argument("-n", type=int)
    parser.add_argument("words", nargs="+")
    args = parser.parse_args()
    hosts = (home / "nodes").read_text().split()
    if args.n is not None:
        hosts = [hosts[args.n]]
    for task in [start(host, {"PBS_JOBID": ID}, args.words, stdout=subprocess.DEVNULL) for host in hosts]:
        task.wait()


def mpiexec():
    """Hydra does the work, so that the ranks make a real world."""
    for flag in ("-n", "--ppn", "--hosts", "--hostfile", "--cpu-bind"):
        parser.add_argument(flag)
    for flag in ("--no-transfer", "--no-abort-on-failure"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("words", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    hosts = args.hosts or ",".join(Path(args.hostfile).read_text().split())
    hydra = [str(Path(sys.executable).with_name("mpiexec")), "-rmk", "user", "-launcher", "ssh", "-hosts", hosts]
    os.execv(hydra[0], [*hydra, "-n", args.n, "-ppn", args.ppn, *args.words])


if __name__ == "__main__":
    globals()[program]()
