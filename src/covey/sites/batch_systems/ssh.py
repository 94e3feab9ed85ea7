"""The `ssh` kind of pilot: hosts that the user lists, with or without a shared file system."""

import os
from collections.abc import Mapping
from functools import partial

from covey.model.errors import InputError
from covey.model.pilots import Allocation, Options
from covey.sites.batch_support.detached_jobs import DetachedJobs, start_detached
from covey.sites.batch_support.protocol import JobRequest, NodeGroup
from covey.sites.batch_support.ssh_launch import allocation_over_ssh, ssh_command
from covey.sites.spec_parsing.host_lists import parse_hosts
from covey.sites.spec_parsing.keys import HOST_KEYS, NODE_SIZE_KEYS, parse_extra, refuse_second_pilot


class Ssh(DetachedJobs):
    """A pilot's job is an SSH client, which starts the pilot on the first host. That starts the others."""

    keys = HOST_KEYS | NODE_SIZE_KEYS | {"extra": parse_extra}
    passes_stdin = True

    def check_options(self, options: Options) -> None:
        if "hosts" not in options:
            raise InputError("name its hosts, as in ssh:hosts=a,b or ssh:hostfile=FILE")
        refuse_second_pilot(options)

    def node_groups(self, options: Options) -> list[NodeGroup]:
        hosts = self.read_allocation({}, options).hosts
        return [NodeGroup(1, host.cores, host.gpus, host.memory) for host in hosts]

    def required_program(self, options: Options) -> str:
        return "ssh"

    def submit(self, job: JobRequest) -> str:
        first_host = parse_hosts(job.options["hosts"])[0]
        reach = partial(ssh_command, job.options, first_host.name)
        if job.package:
            from covey.sites.shipping.delivery import on_remote_host

            command = on_remote_host(job.package, job.argv[2:], reach, reach)
        else:
            command = reach(job.argv)
        return start_detached(job, command, os.environ, job.stdin)

    def read_allocation(self, env: Mapping[str, str], options: Options) -> Allocation:
        return allocation_over_ssh(parse_hosts(options["hosts"]), options)


SYSTEM = Ssh
