"""The search for Pegasus catalogs that are files of their own, as `pegasus.properties` and Pegasus's defaults name."""

import os
import re

from covey.formats.pegasus_catalogs import Catalogs, profile_key, resolve_location
from covey.formats.text_input import read_text
from covey.model import limits

_DEFAULT_FILES = {"replica": "replicas.yml", "transformation": "transformations.yml", "site": "sites.yml"}
_PROPERTY_LINE = r"(?m)^[ \t]*{}[ \t]*[=: ][ \t]*(\S.*)"  # A pattern for the key goes between the braces.
_CATALOG_PROPERTY = re.compile(_PROPERTY_LINE.format(r"pegasus\.catalog\.(\w+)\.file"))
_PROFILE_PROPERTY = re.compile(
    _PROPERTY_LINE.format(r"((?:env\.|dagman\.|condor\.|globus\.|pegasus\.(?=cores|gpus|memory|clusters))[\w.]+)")
)


def read_catalog_file(path: str) -> Catalogs:
    """Return the catalogs in one YAML or JSON file."""
    from covey.formats.pegasus_yaml import read_catalog
    from covey.formats.yaml_fast import load_json, load_yaml

    text = read_text(path, limits.FILE_BYTES)
    document = load_json(text, path) if path.endswith(".json") else load_yaml(text, path)
    return read_catalog(document, path)


def named_catalogs(properties: str, file: str) -> dict[str, str]:
    """Return the path of each kind of catalog that the text of a properties file names. Paths start from `file`."""
    named = _CATALOG_PROPERTY.findall(properties)
    return {kind: resolve_location(path, file) for kind, path in named if kind in _DEFAULT_FILES}


def read_catalogs(paths: list[str], folders: list[str], properties: str = "pegasus.properties") -> Catalogs:
    """Return the catalogs at these paths, merged with those that Pegasus would use if called in one of the folders.

    Of each kind of catalog, the first folder that has one counts. What comes earlier outranks what comes later.
    """
    catalogs = Catalogs()
    found: dict[str, str] = {}
    for folder in folders:
        file = os.path.join(folder, properties)
        text = read_text(file, limits.YAML_BYTES) if os.path.isfile(file) else ""
        profiles = {profile_key(*key.split(".", 1)): value.strip() for key, value in _PROFILE_PROPERTY.findall(text)}
        catalogs.profiles = profiles | catalogs.profiles
        named = named_catalogs(text, file)
        for kind, default in _DEFAULT_FILES.items():
            path = named.get(kind) or os.path.join(folder, default)
            if not path.endswith((".yml", ".yaml", ".json")):
                catalogs.ignored[f"the catalog {os.path.basename(path)}, which is not YAML"] = None
            elif os.path.isfile(path):
                found.setdefault(kind, path)
    for path in dict.fromkeys([*paths, *found.values()]):
        catalogs.add(read_catalog_file(path))
    return catalogs
