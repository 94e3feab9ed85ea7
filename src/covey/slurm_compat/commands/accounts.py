"""Answers sacctmgr and sshare, with which tools check an account before they submit.

covey has no accounts, and takes any. So these are the site's own commands if it has them, and otherwise list nothing.
"""

import shutil

from covey.sites.variable_names import without_shims
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services


async def perform(request: Request, services: Services) -> int:
    real_command = shutil.which(request.command, path=without_shims(request.env).get("PATH", ""))
    if real_command and real_command != services.folder.shim_path(request.command):
        request.continue_in("become", real_command)
    elif request.command == "sacctmgr" and not {"list", "show"} & {argument.lower() for argument in request.argv}:
        raise SlurmError("covey has no accounts, so its sacctmgr can only list, and lists nothing")
    return 0
