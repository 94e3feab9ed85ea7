"""A whole batch system in one file, over the mock programs of test_new_batch_system.py."""

import os

from covey.model.pilots import Allocation, BatchJobStatus, Host
from covey.sites.batch_support.client_programs import output_of, submit_script
from covey.sites.batch_support.job_scripts import job_script
from covey.sites.batch_support.protocol import BatchSystem
from covey.sites.batch_support.ssh_launch import Launch
from covey.sites.job_environment import outside_job
from covey.sites.spec_parsing.keys import SIZE_KEYS, text_keys


class Toy(BatchSystem):
    keys = SIZE_KEYS | text_keys("queue")
    job_id_variable = "TOY_JOB_ID"
    host_variable = "TOY_STEP_HOST"
    job_variables = ("TOY_JOB_",)
    step_variables = ("TOY_STEP_",)

    def required_program(self, options):
        return "toysub"

    def submit(self, job):
        argv = ["toysub", job.name, job.options.get("queue", "normal"), str(job.options.get("nodes", 1))]
        script = job_script(job.options, job.argv, job.log, login=False)
        return submit_script(argv, outside_job(os.environ), script, unavailable="server is down")

    def status(self, ids):
        running = self._running_jobs().values()
        return {id: BatchJobStatus("running" if id in running else "ended") for id in ids}

    def cancel(self, id):
        output_of(["toydel", id], os.environ)

    def find(self, options, name):
        return self._running_jobs().get(name)

    def _running_jobs(self):
        return dict(map(str.split, output_of(["toystat"], os.environ).splitlines()))

    def read_allocation(self, env, options):
        return Allocation(self.kind, tuple(Host(name, cores=1) for name in env["TOY_JOB_HOSTS"].split()))

    def launch(self, allocation, hosts, argv):
        return [Launch(["toyrun", host, *argv], dict(os.environ)) for host in hosts]


SYSTEM = Toy
