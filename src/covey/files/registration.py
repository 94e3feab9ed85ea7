"""Enters a workflow's delivered outputs in a replica catalog of the user's, in Pegasus's text or YAML format."""

import os
from typing import Any

from covey.files.errors import StagingError, quoted
from covey.files.locks import running_alone
from covey.files.workdir import WorkDir
from covey.model.file_ops import Register, RunProgram
from covey.store.atomic_write import write_atomically

_Entry = tuple[str, str, str]  # The logical name, the URL and the site.


def register(op: Register, workdir: WorkDir) -> None:
    """Add the entries that the catalog lacks. An optional output that was not written gets none."""
    entries = [
        (os.fsdecode(file.name), url, site)
        for file, url, site in op.replicas
        if not file.optional or file.name in workdir.origin(file).outputs
    ]
    path = os.path.realpath(op.catalog)
    with running_alone(RunProgram("", "", "", 0, [], [path], {}), workdir, 0):
        text, mode = "", 0o666
        if os.path.exists(path):
            with open(path, encoding="utf-8") as catalog:
                text, mode = catalog.read(), os.stat(path).st_mode & 0o777
        changed = _add_lines(text, entries) if op.is_text else _add_to_yaml(text, entries, path)
        write_atomically(path, changed.encode(), mode=mode)


def _add_lines(text: str, entries: list[_Entry]) -> str:
    def quote(word: str) -> str:
        return '"{}"'.format(word.replace("\\", "\\\\").replace('"', '\\"'))

    lines = text.splitlines()
    present = set(lines)
    added = (f"{quote(name)} {quote(url)} site={quote(site)}" for name, url, site in entries)
    return "\n".join([*lines, *(line for line in added if line not in present), ""])


def _add_to_yaml(text: str, entries: list[_Entry], path: bytes) -> str:
    import yaml

    try:
        # Scalars stay text, so that a name such as 010 is not rewritten as a number.
        document: Any = yaml.load(text, yaml.BaseLoader) or {"pegasus": "5.0"}
        replicas = document["replicas"] = document.get("replicas") or []
        for replica in replicas:
            if "regex" in replica:
                replica["regex"] = replica["regex"].lower() in ("true", "yes", "on")
        by_name = {replica["lfn"]: replica for replica in replicas if "pfns" in replica and not replica.get("regex")}
        for name, url, site in entries:
            if name not in by_name:
                by_name[name] = {"lfn": name, "pfns": []}
                replicas.append(by_name[name])
            if (location := {"site": site, "pfn": url}) not in by_name[name]["pfns"]:
                by_name[name]["pfns"].append(location)
    except (yaml.YAMLError, TypeError, KeyError, AttributeError):
        raise StagingError("exit", f"{quoted(path)} is not a replica catalog in YAML; mend it") from None
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
