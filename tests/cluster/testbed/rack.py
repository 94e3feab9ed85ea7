"""The process that owns the hosts. It runs in the test bed's directory, and takes orders on a socket there.

Its network namespace holds only the switch, and the hosts' process namespaces lie inside its own. So the machine's
network is untouched, two test beds share no name, and nothing outlives this process. Every host sees the directory,
which lets a test on head give orders too.
"""

import json
import os
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOCKET = "orders"
ORDER_BYTES = 1 << 17
ADDRESSES = {name: address for address, name in map(str.split, (HERE / "etc/hosts").read_text().splitlines()[1:])}
NODES = [name for name in ADDRESSES if name != "head"]

# Open MPI refuses root, and would spin on and bind to the few cores that all hosts share.
_ON_A_HOST = {
    "COVEY_TESTBED": "/run/testbed",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}
_NSENTER = shutil.which("nsenter")


class Refused(Exception):
    pass


def _link(words):
    subprocess.run(["ip", "link", *words.split()], check=True)


class Host:
    def __init__(self, name):
        self.name = name
        self.state = "off"
        self._process = None

    def boot(self):
        unshare = ["unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
        with open(f"log/{self.name}-boot.log", "a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen([*unshare, "bash", HERE / "boot.sh", self.name], text=True, **pipes)
        self._hear("unplugged")
        # The same hardware address after every boot, or the others' ARP caches would point at the old one.
        mac = f"02:42:00:00:00:{list(ADDRESSES).index(self.name):02x}"
        _link(f"add {self.name} up master switch type veth peer name eth0 address {mac} netns {self._process.pid}")
        self.state = "up"
        print(ADDRESSES[self.name], file=self._process.stdin, flush=True)
        self._hear("up")

    def _hear(self, word):
        if self._process.stdout.readline().strip() != word:
            self.state = "off"  # Its cable has gone with it.
            self._process.communicate()
            raise Refused(f"{self.name} did not boot; see {os.getcwd()}/log/{self.name}-boot.log")

    def plug(self, connected):
        self._need_power()
        _link(f"set {self.name} {'master switch' if connected else 'nomaster'}")
        self.state = "up" if connected else "cut"

    def power_off(self):
        if self.state != "off":
            # The cable goes first, or the dying kernel would close the host's connections politely.
            _link(f"delete {self.name}")
            self.state = "off"
            self._process.communicate()

    def enter(self, *words):
        self._need_power()
        pid = self._process.pid
        return [_NSENTER, f"--target={pid}", "-m", "-u", "-i", "-n", f"--pid=/proc/{pid}/ns/pid_for_children", *words]

    def _need_power(self):
        if self.state == "off":
            raise Refused(f"{self.name} is off; boot it with `up`")


class Rack(socketserver.ThreadingUnixStreamServer):
    socket_type = socket.SOCK_SEQPACKET
    request_queue_size = 64
    daemon_threads = True

    def __init__(self):
        super().__init__(SOCKET, None)
        self._hosts = {name: Host(name) for name in ADDRESSES}
        self._changing = threading.Lock()

    def finish_request(self, caller, _):
        order, streams, _, _ = socket.recv_fds(caller, ORDER_BYTES, 3)
        try:
            reply = self._obey(caller, streams, **json.loads(order))
        except (Refused, subprocess.CalledProcessError) as error:
            reply = {"error": str(error)}
        finally:
            for stream in streams:
                os.close(stream)
        with suppress(BrokenPipeError):
            caller.send(json.dumps(reply).encode())

    def _obey(self, caller, streams, verb, host=None, **details):
        if verb == "on":
            return {"status": self._run(caller, streams, self._hosts[host], **details)}
        if verb == "hold":
            caller.send(b"{}")
            caller.recv(1)
        if verb in ("hold", "down"):
            os._exit(0)
        with self._changing:
            if verb == "up":
                self._boot_all()
            elif verb == "kill":
                self._hosts[host].power_off()
            elif verb == "cut":
                self._hosts[host].plug(False)
            elif verb == "heal":
                self._hosts[host].plug(True)
                # This makes slurmd report in. The controller would try a silent node again only after minutes.
                subprocess.run(self._hosts[host].enter("sh", "-c", "kill -HUP $(cat /run/slurmd.pid)"), check=True)
                self._await_service(host)
            return {"states": {name: each.state for name, each in self._hosts.items()}}

    def _boot_all(self):
        off = [host for host in self._hosts.values() if host.state == "off"]
        for host in off:
            host.boot()
        for host in off:
            if host.name in NODES:
                self._await_service(host.name)

    def _await_service(self, node):
        head = self._hosts["head"]
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline:
            state = subprocess.check_output(head.enter("sinfo", "-h", "-o%T", "-n", node), text=True).strip()
            if state in ("idle", "mixed", "allocated"):
                return
            if state.startswith("down"):  # Left alone, Slurm takes minutes to try such a node again.
                subprocess.run(head.enter("scontrol", "update", f"NodeName={node}", "State=RESUME"))
            time.sleep(0.1)
        raise Refused(f"Slurm still has {node} as {state}; see {os.getcwd()}/log")

    def _run(self, caller, streams, host, words, cwd, env):
        """The command gets the caller's own streams, and is killed if the caller goes away."""
        stdio = dict(zip(("stdin", "stdout", "stderr"), streams, strict=True))
        line = host.enter("/usr/bin/env", f"--chdir={cwd}", "--", *words)
        with subprocess.Popen(line, env=env | _ON_A_HOST, start_new_session=True, **stdio) as process:
            ended = os.pidfd_open(process.pid)
            if ended not in select.select([ended, caller], [], [])[0]:
                os.killpg(process.pid, signal.SIGKILL)
            os.close(ended)
        return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _furnish():
    for folder in ("etc", "log"):
        shutil.rmtree(folder, ignore_errors=True)
    Path(SOCKET).unlink(missing_ok=True)
    os.mkdir("log")
    shutil.copytree(HERE / "etc", "etc")
    Path("munge.key").write_bytes(os.urandom(256))
    for secret in ("munge.key", "etc/slurm/slurmdbd.conf"):
        os.chmod(secret, 0o600)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", f"etc/ssh/{key}"], check=True)
    Path("etc/ssh/ssh_known_hosts").write_text("* " + Path("etc/ssh/host.pub").read_text())


def _export_folders():
    """Make the folders behind each host's /run/nfs and /run/nfs-brief, on a file system that has file handles."""
    subprocess.run(["gcc", "-o", "nfs_client", HERE / "nfs_client.c", "-lfuse3", "-pthread"], check=True)
    for name in ("nfs", "nfs-brief"):
        subprocess.run(["mount", "--mkdir", "-t", "tmpfs", "none", f"exports/{name}"], check=True)


if __name__ == "__main__":
    _furnish()
    _export_folders()
    _link("add switch up type bridge")
    with Rack() as rack:
        print("listening", flush=True)
        rack.serve_forever()
