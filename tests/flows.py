"""What tests of workflows share: files to run, and a server to fetch from."""

import hashlib
import json
import textwrap
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from support import covey, lines

from covey.cli.parsing import Parser
from covey.cli.subcommands import plan as command
from covey.cli.workflow_planning import read_planner_options
from covey.formats.detect_format import read_file
from covey.model.task_spec import Template
from covey.planner.make_plan import make_plan
from covey.planner.site_storage import sites_of
from covey.store.run_directory import RunConfig

# Notes its first argument in $RAN, and copies the files that follow, and that argument, to its last.
JOIN = """#!/bin/sh
name=$1; shift; echo "$name" >> "$RAN"
[ -e "$RAN.fail-$name" ] && exit 3
for last; do :; done
{ while [ $# -gt 1 ]; do cat "$1" || exit 9; shift; done; echo "$name"; } > "$last"
"""


def write(name, text, mode=0o644):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    path.chmod(mode)
    return path


def run(*words, status=0):
    """The tasks that noted themselves in the file `ran`."""
    Path("ran").unlink(missing_ok=True)
    covey(*words, status=status)
    return sorted(lines("ran"))


def is_waiting_for_lock(folder):
    """Whether some process waits for a lock in one of this folder's files."""
    inodes = [f":{path.stat().st_ino} " for path in Path(folder).iterdir()]
    return any("->" in line and inode in line for line in lines("/proc/locks") for inode in inodes)


def plan_of(*words):
    """As `covey plan` makes it, but in this process."""
    command.configure(parser := Parser("plan", ""))
    args = parser.read(list(map(str, words)))
    workflow = read_file(args.file, Template(), whole=True)
    sites = sites_of(RunConfig(max_workers=args.max_workers, pilots=tuple(args.pilot or ())))
    return make_plan(workflow, read_planner_options(workflow, args, Template(), sites))


def reasons(*words):
    """Of the tasks that would run."""
    plan = plan_of(*words)
    assert not plan.faults
    return {task.id: why for task, runs, why in zip(plan.workflow.tasks, plan.runs, plan.reasons, strict=True) if runs}


def job(id, inputs="", output="", wanted=True, **more):
    uses = [{"lfn": name, "type": "input"} for name in inputs.split()]
    uses += [{"lfn": name, "type": "output", "stageOut": wanted} for name in output.split()]
    arguments = [id, *inputs.split(), output or "/dev/null"]
    return {"type": "job", "id": id, "name": "join", "arguments": arguments, "uses": uses} | more


def replica(name, *locations, **more):
    return {"lfn": name, "pfns": [{"site": "local", "pfn": str(location)} for location in locations]} | more


def pegasus(jobs, replicas=(), file="flow.yml", **more):
    """JSON is YAML too."""
    site = {"name": "local", "type": "installed", "pfn": str(write("bin/join", JOIN, 0o755))}
    document = {
        "pegasus": "5.0",
        "name": Path(file).stem,
        "profiles": {"env": {"RAN": str(Path("ran").absolute())}},
        "replicaCatalog": {"replicas": list(replicas)},
        "transformationCatalog": {"transformations": [{"name": "join", "sites": [site]}]},
        "jobs": jobs,
    }
    return write(file, json.dumps(document | more, indent=1)).name


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    """Plain HTTP, and as much of S3 as it takes to get, put, copy and delete an object."""

    protocol_version = "HTTP/1.1"  # S3's clients wait for "100 Continue".

    def log_message(self, *_):
        pass

    @property
    def name(self):
        return unquote(urlsplit(self.path).path)

    def answer(self, status, data=b"", length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data) if length is None else length))
        self.send_header("ETag", f'"{hashlib.md5(data).hexdigest()}"')
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_HEAD(self):
        self.answer(200, self.server.files[self.name]) if self.name in self.server.files else self.answer(404)

    def do_GET(self):
        if "list-type" in self.path:
            return self.answer(200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>")
        self.server.requests.append((self.name, self.headers.get("Cache-Control")))
        data, faults = self.server.files.get(self.name), self.server.faults.get(self.name)
        fault = faults.pop(0) if faults else None
        if data is None or fault == "busy":
            return self.answer(503 if fault else 404)
        self.answer(200, {"corrupt": data.swapcase(), "cut": data[:1]}.get(fault, data), len(data))

    def do_PUT(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        source = self.headers.get("x-amz-copy-source")
        self.server.files[self.name] = self.server.files[f"/{unquote(source).lstrip('/')}"] if source else body
        self.answer(200, b"<CopyObjectResult/>" if source else b"")

    def do_DELETE(self):
        self.server.files.pop(self.name, None)
        self.answer(204)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        for part in body.split("<Key>")[1:]:
            self.server.files.pop(f"{self.name.rstrip('/')}/{part.partition('<')[0]}", None)
        self.answer(200, b"<DeleteResult/>")


@contextmanager
def serving(host="127.0.0.1"):
    """Has `files` and `faults` by path, the `requests` so far, and its `url`."""
    with ThreadingHTTPServer((host, 0), _Handler) as server:
        server.files, server.faults, server.requests = {}, {}, []
        server.url = f"http://{host}:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
