"""Opens Pegasus's form of S3 URL, `s3://USER@SITE/BUCKET/KEY`, in which two names stand for a server and its keys."""

import os
import re
from configparser import ConfigParser, Error
from typing import Any

PEGASUS_URL = re.compile(r"(s3s?)://([^/:@]+)@([^/@]+)/(.*)", re.DOTALL)


def connect(url: re.Match[str]) -> tuple[Any, str]:
    """Return the fsspec file system and the path for a URL that has matched."""
    import fsspec

    scheme, user, site, path = url.groups()
    named = os.environ.get("PEGASUS_CREDENTIALS") or os.environ.get("S3CFG")
    usual = [os.path.expanduser(f"~/.pegasus/{name}") for name in ("credentials.conf", "s3cfg")]
    file = named or next(filter(os.path.exists, usual), usual[0])
    settings = ConfigParser(interpolation=None)
    try:
        settings.read(file)
        endpoint = settings[site]["endpoint"]
        key, secret = (settings[f"{user}@{site}"][name] for name in ("access_key", "secret_key"))
    except (KeyError, Error):  # The parser's own message would quote a line, which may hold a key.
        needed = f"[{site}] with endpoint, and [{user}@{site}] with access_key and secret_key"
        raise ValueError(f"{file} must be an INI file that has {needed}") from None
    if scheme == "s3s":
        endpoint = re.sub("^http:", "https:", endpoint)
    options = {"endpoint_url": endpoint, "key": key, "secret": secret}
    if region := settings[site].get("region"):
        options["client_kwargs"] = {"region_name": region}  # type: ignore[assignment]
    return fsspec.filesystem("s3", **options), path
