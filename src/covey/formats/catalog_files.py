"""Finding and reading catalogs that are files of their own."""

import os
import re

from covey.formats.pegasus_catalogs import Catalogs, location, profile_key
from covey.formats.sources import read_text
from covey.model import limits

_DEFAULTS = {"replica": "replicas.yml", "transformation": "transformations.yml", "site": "sites.yml"}
_LINE = r"(?m)^[ \t]*{}[ \t]*[=: ][ \t]*(\S.*)"
_PROPERTY = re.compile(_LINE.format(r"pegasus\.catalog\.(\w+)\.file"))
_PROFILE = re.compile(
    _LINE.format(r"((?:env\.|dagman\.|condor\.|globus\.|pegasus\.(?=cores|gpus|memory|clusters))[\w.]+)")
)


def read_catalog_file(path: str) -> Catalogs:
    from covey.formats.pegasus import read_catalog
    from covey.formats.yaml_fast import load_json, load_yaml

    text = read_text(path, limits.FILE_BYTES)
    return read_catalog((load_json if path.endswith(".json") else load_yaml)(text, path), path)


def named_catalogs(properties: str, file: str) -> dict[str, str]:
    """The file of each kind of catalog that Pegasus properties name."""
    return {kind: location(path, file) for kind, path in _PROPERTY.findall(properties) if kind in _DEFAULTS}


def read_catalogs(paths: list[str], folders: list[str], properties: str = "pegasus.properties") -> Catalogs:
    """Those named, and then of each kind the first that Pegasus would use if it were called in one of the folders."""
    catalogs, found = Catalogs(), dict[str, str]()
    for folder in folders:
        file = os.path.join(folder, properties)
        text = read_text(file, limits.YAML_BYTES) if os.path.isfile(file) else ""
        profiles = {profile_key(*key.split(".", 1)): value.strip() for key, value in _PROFILE.findall(text)}
        catalogs.profiles = profiles | catalogs.profiles
        named = named_catalogs(text, file)
        for kind, default in _DEFAULTS.items():
            path = named.get(kind) or os.path.join(folder, default)
            if not path.endswith((".yml", ".yaml", ".json")):
                catalogs.ignored[f"the catalog {os.path.basename(path)}, which is not YAML"] = None
            elif os.path.isfile(path):
                found.setdefault(kind, path)
    for path in dict.fromkeys([*paths, *found.values()]):
        catalogs.add(read_catalog_file(path))
    return catalogs
