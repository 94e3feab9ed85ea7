"""Makes a task that has some whole nodes of a Slurm job see only those, in Slurm's variables and through srun."""

import os
import shlex
import shutil
from collections.abc import Mapping
from hashlib import sha256

from covey.model.pilots import Allocation
from covey.sites.batch_systems.slurm.variables import REAL_JOB
from covey.sites.spec_parsing.host_lists import compress, show_counts
from covey.store.atomic_write import write_atomically

_OTHER_HOSTS = "COVEY_HOSTS_OF_OTHERS"

# No variable tells srun which of the job's nodes to take, so this goes before it on the PATH.
_SRUN_SCRIPT = """\
#!/bin/sh
if [ -n "${others}" ] && [ "$SLURM_JOB_ID" = "${job}" ]; then
    exec {srun} --exclude="${others}" "$@"
fi
exec {srun} "$@"
"""


def variables_for_hosts(allocation: Allocation, hosts: list[str], env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a task that has these hosts, and otherwise this environment."""
    own = [host for host in allocation.hosts if host.name in hosts]
    others = [host.name for host in allocation.hosts if host.name not in hosts]
    if not others:
        return {}
    found = {_OTHER_HOSTS: compress(others)}
    found |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(len(own)))
    found |= dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), compress(host.name for host in own))
    cpus = show_counts(host.cores or 1 for host in own)
    found |= dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"), cpus)
    path = env.get("PATH", os.defpath)
    if srun := shutil.which("srun", path=path):
        found["PATH"] = f"{_folder_with_script(srun, env['COVEY_DIR'])}:{path}"
    return found


def _folder_with_script(srun: str, run_path: str) -> str:
    script = os.fsencode(_SRUN_SCRIPT.format(srun=shlex.quote(srun), others=_OTHER_HOSTS, job=REAL_JOB))
    folder = f"{run_path}/ranks/{sha256(script).hexdigest()[:24]}"
    if not os.access(f"{folder}/srun", os.X_OK):
        os.makedirs(folder, exist_ok=True)
        draft = f"{folder}/{os.urandom(8).hex()}"
        write_atomically(draft, script)
        os.chmod(draft, 0o700)
        os.rename(draft, f"{folder}/srun")
    return folder
