"""Finding and reading catalogs that are files of their own."""

import os
import re

from covey.formats.catalogs import Catalogs, location
from covey.formats.sources import read_text
from covey.model import limits

_DEFAULTS = {"replica": "replicas.yml", "transformation": "transformations.yml", "site": "sites.yml"}
_PROPERTY = re.compile(r"^[ \t]*pegasus\.catalog\.(\w+)\.file[ \t]*[=: ][ \t]*(\S.*)", re.MULTILINE)


def read_catalog_file(path: str) -> Catalogs:
    from covey.formats.outlines import load_json, load_yaml
    from covey.formats.pegasus import read_catalog

    text = read_text(path, limits.FILE_BYTES)
    return read_catalog((load_json if path.endswith(".json") else load_yaml)(text, path), path)


def named_catalogs(properties: str, file: str) -> dict[str, str]:
    """The file of each kind of catalog that Pegasus properties name."""
    return {kind: location(path, file) for kind, path in _PROPERTY.findall(properties) if kind in _DEFAULTS}


def usual_catalogs(folders: list[str], properties: str = "pegasus.properties") -> list[str]:
    """Of each kind, the first that Pegasus would use if it were called in one of these folders."""
    found: dict[str, str] = {}
    for folder in folders:
        path = os.path.join(folder, properties)
        named = named_catalogs(read_text(path, limits.YAML_BYTES), path) if os.path.isfile(path) else {}
        for kind, default in _DEFAULTS.items():
            path = named.get(kind) or os.path.join(folder, default)
            if path.endswith((".yml", ".yaml", ".json")) and os.path.isfile(path):
                found.setdefault(kind, path)
    return list(found.values())
