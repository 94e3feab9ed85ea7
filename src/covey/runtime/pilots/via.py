"""Has a login node carry out the orders for the pilots of one spec with `via`. login_node.py is the other end."""

import os
import subprocess
import threading
import time
from contextlib import suppress
from shlex import join, quote

import msgspec

from covey.core.events import CancelPilot, PilotsPolled, PilotSubmitted, PollPilots, SubmitPilot
from covey.model.errors import InputError, RunError
from covey.model.journal_records import PilotStateChanged
from covey.model.nodes import ROOT
from covey.runtime.node_config import NodeConfig, remote_command
from covey.runtime.pilots.login_node import READY, Leave, Opening, Reply
from covey.runtime.pilots.submitter import PilotOrder
from covey.sites.batch_support.job_scripts import script_lines
from covey.sites.pilot_spec import given_keys
from covey.sites.shipping.delivery import on_remote_host
from covey.sites.shipping.package import package_of_this_process
from covey.store.run_directory import RunDir
from covey.system import log
from covey.system.channel import frame, receive_blocking
from covey.system.network import choose_address
from covey.system.ssh_tunnel import SSH_OPTIONS

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
_QUOTED_LINES = 8


class ViaSubmitter:
    """Holds one SSH connection to the login node, and makes a new one if that breaks while pilots need it."""

    def __init__(self, config: NodeConfig, spec: str) -> None:
        self._config = config
        self._run = RunDir(config.dir)
        self._keys = given_keys(spec)
        self._folder = self._run.secret(f"via {spec}").hex()[:16]
        self._log = self._run / f"pilots/via-{self._folder[:4]}.log"
        self._lock = threading.Lock()  # The thread that waits for SSH to end shares all that follows.
        self._ssh: subprocess.Popen[bytes] | None = None
        self._has_connected = False
        self._live: dict[str, PilotStateChanged] = {}  # by name
        self._unsent: dict[str, CancelPilot] = {}

    def perform(self, order: PilotOrder) -> PilotSubmitted | PilotsPolled | None:
        """Carry out an order, and return the answer to it, if it has one."""
        with self._lock:
            if isinstance(order, CancelPilot):
                self._live.pop(order.pilot.name, None)
            else:
                pilots = order.pilots if isinstance(order, PollPilots) else [order.pilot]
                self._live.update((pilot.name, pilot) for pilot in pilots)
            try:
                event = self._ask(order)
            except (InputError, RunError) as error:
                event = self._without_login_node(order, str(error))
            if isinstance(event, PilotsPolled):
                for name in [name for name, status in event.jobs.items() if status.state == "ended"]:
                    del self._live[name]
            elif event and not event.job and not event.is_put_off:
                del self._live[event.name]
            return event

    def cancel_all(self) -> None:
        for pilot in list(self._live.values()):
            self.perform(CancelPilot(pilot))

    def close(self) -> None:
        with self._lock:
            if self._unsent or (self._ssh and not self._live):
                try:
                    self._ask(Leave())
                except (InputError, RunError) as error:
                    for name in self._unsent:
                        log.error(f"cannot cancel pilot {name}: {error}")
            self._live.clear()
            self._unsent.clear()
            self._hang_up()

    def _without_login_node(self, order: PilotOrder, problem: str) -> PilotSubmitted | None:
        """Return the answer to an order that has not been carried out. A login node that has worked is waited for."""
        if isinstance(order, SubmitPilot):
            return PilotSubmitted(order.pilot.name, "", problem, is_put_off=self._has_connected)
        if isinstance(order, CancelPilot):
            self._unsent[order.pilot.name] = order
        return None

    def _ask(self, order: PilotOrder | Leave) -> PilotSubmitted | PilotsPolled | None:
        """Pass on an order, after the cancellations that are owed. Raise RunError if the login node does not answer."""
        if not self._ssh:
            self._connect()
        for name, cancellation in list(self._unsent.items()):
            self._exchange(cancellation)
            del self._unsent[name]
        return self._exchange(order)

    def _exchange(self, order: PilotOrder | Leave) -> PilotSubmitted | PilotsPolled | None:
        assert self._ssh and self._ssh.stdout
        self._send(order)
        data = receive_blocking(self._ssh.stdout)
        if not data:
            raise self._failure()
        reply = msgspec.msgpack.decode(data, type=Reply)
        for name, text in reply.logs.items():
            with suppress(OSError), open(self._run / f"pilots/{os.path.basename(name)}", "wb") as file:
                file.write(text)
        return reply.event

    def _send(self, message: object) -> None:
        assert self._ssh and self._ssh.stdin
        with suppress(BrokenPipeError):  # The end of its output will tell.
            self._ssh.stdin.write(frame(message))
            self._ssh.stdin.flush()

    def _connect(self) -> None:
        sockets = f"/tmp/covey-{os.urandom(8).hex()}", f"/tmp/covey-{os.urandom(8).hex()}"
        command = self._command(sockets)
        os.makedirs(self._run / "pilots", exist_ok=True)
        with open(self._log, "ab") as errors:
            self._log_start = errors.tell()
            self._ssh = ssh = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
        self._send(Opening(self._config, self._folder, self._keys["via"], self._keys.get("ports", ""), sockets))
        assert ssh.stdout
        if not any(line.endswith(READY) for line in ssh.stdout):
            raise self._failure()
        self._has_connected = True
        threading.Thread(target=self._reconnect_after, args=(ssh,), daemon=True).start()

    def _command(self, sockets: tuple[str, str]) -> list[str]:
        """Return the command that starts covey on the login node, with these sockets leading to the root."""
        _, root = self._run.latest(ROOT)
        assert root
        forwards = ["-oExitOnForwardFailure=yes"]
        for path, addresses in zip(sockets, (root.address, root.data_address), strict=True):
            forwards += ["-R", f"{path}:{choose_address(addresses, near=True)}"]
        argv = remote_command("covey.runtime.pilots.login_node")
        if self._keys.get("ship") != "true":
            return self._over_ssh(argv, forwards)
        package = package_of_this_process()
        return on_remote_host(package, argv[1:], self._over_ssh, lambda start: self._over_ssh(start, forwards))

    def _over_ssh(self, argv: list[str], flags: list[str] | None = None) -> list[str]:
        """Return the command that runs `argv` in a login shell, where the batch system's programs are on the PATH."""
        lines = [f"cd {quote(os.getcwd())} 2>/dev/null"]
        lines += script_lines({"python": self._keys.get("python")}, argv, login=False)
        shell = join(["exec", "bash", "-lc", "; ".join(lines)])
        return ["ssh", "-T", *SSH_OPTIONS, *(flags or []), "--", self._keys["via"], shell]

    def _failure(self) -> RunError:
        self._hang_up()
        with open(self._log, errors="replace") as errors:
            errors.seek(self._log_start)
            said = log.for_users(errors.read().splitlines())[-_QUOTED_LINES:]
        return RunError("\n    | ".join([f"the connection to the login node {self._keys['via']} has ended", *said]))

    def _hang_up(self) -> None:
        if ssh := self._ssh:
            self._ssh = None
            ssh.communicate()

    def _reconnect_after(self, ssh: "subprocess.Popen[bytes]") -> None:
        """Wait for this connection to end. The pilots' links have then broken, and cannot wait for the next order."""
        ssh.wait()
        with self._lock:
            if self._ssh is ssh:
                log.warning(str(self._failure()))
        pause = _FIRST_PAUSE
        while True:
            time.sleep(pause)
            with self._lock, suppress(InputError, RunError):
                if not self._ssh and (self._live or self._unsent):
                    self._ask(PollPilots([]))
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
