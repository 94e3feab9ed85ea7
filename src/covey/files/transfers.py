"""Copies a file between paths and URLs, with proof that it arrived.

A draft is written beside the target, read back and hashed, and only then given the target's name. A source is tried
three times, with pauses, the last time with the safest settings. Then the next source is.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any
from urllib.parse import quote

from covey.files.catalog import Catalog
from covey.files.errors import StagingError

Environment = Mapping[bytes, bytes]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_PAUSES = (0, 0.25, 1)  # Seconds before each attempt.
_BLOCK_BYTES = 4 << 20
_SAFE_BLOCK_BYTES = 32 << 10
_HTTP_TIMEOUT = 60  # Seconds in which nothing arrives.
_VERSION_FIELDS = ("size", "ETag", "Last-Modified", "LastModified", "mtime")
_EXECUTABLE_BITS = 0o111

# These hosts were asked for a version in vain. A plan would otherwise wait again for each of their files.
_silent_hosts: set[str] = set()


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def host_of(url: str) -> str:
    return url.split("/")[2]


def join(base: str, name: bytes) -> str:
    """Return the URL of a file in the folder that has the URL `base`."""
    tail = quote(name) if base.startswith("http") else os.fsdecode(name)
    return f"{base.rstrip('/')}/{tail}"


def without_passwords(text: str) -> str:
    """Return a text with stars in place of the passwords in its URLs."""
    return re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)


def filesystem(url: str, env: Environment, safe: bool = False) -> tuple[Any, str]:
    """Return the fsspec file system for a URL, and the path within it. Unless `safe`, connections are used again.

    This process takes on the environment `env`, since the libraries look for their credentials there.
    """
    if env is not os.environb and os.environb != env:
        os.environb.clear()
        os.environb.update(env)
    import fsspec

    scheme, _, rest = url.partition("://")
    if scheme in ("sftp", "scp", "ssh"):
        from covey.files.sftp import connect

        return connect(rest, safe)
    if scheme in ("http", "https"):
        return fsspec.filesystem("http", skip_instance_cache=safe, **_http_options(safe)), url
    if scheme in ("s3", "s3s"):
        from covey.files import pegasus_s3

        if match := pegasus_s3.PEGASUS_URL.fullmatch(url):
            return pegasus_s3.connect(match, safe)
    system, path = fsspec.core.url_to_fs(url, skip_instance_cache=safe)
    return system, path


def _http_options(safe: bool) -> dict[str, Any]:
    import aiohttp

    timeout = aiohttp.ClientTimeout(connect=_HTTP_TIMEOUT, sock_read=_HTTP_TIMEOUT)
    headers = {"Accept-Encoding": "identity"}
    if safe:
        headers |= {"Cache-Control": "no-cache", "Connection": "close"}
    return {"block_size": 0, "headers": headers, "client_kwargs": {"timeout": timeout, "trust_env": True}}


def version_of(url: str, env: Environment) -> str:
    """Return a text that changes when a remote file does, or nothing if the file cannot be reached."""
    if host_of(url) in _silent_hosts:
        return ""
    try:
        system, path = filesystem(url, env)
        system.invalidate_cache()
        info = system.info(path)
    except (ConnectionError, TimeoutError):
        _silent_hosts.add(host_of(url))
        return ""
    except Exception:  # Each protocol has errors of its own.
        return ""
    return " ".join([without_passwords(url), *(str(info[field]) for field in _VERSION_FIELDS if field in info)])


def digest_of(location: str, catalog: Catalog, env: Environment) -> str | None:
    """Return the SHA-256 of what is at a path or URL, or None if nothing is."""
    if not is_url(location):
        return catalog.digest(os.fsencode(location))
    try:
        return _read_digest(location, env)
    except FileNotFoundError:
        return None
    except Exception as error:
        raise StagingError("exit", f"cannot read {without_passwords(location)}: {_describe(error)}") from None


def transfer(
    sources: list[str], target: str, sha256: str, catalog: Catalog, env: Environment, backup: str | None = None
) -> str:
    """Copy the first source that works to the target, and return its digest, which must be `sha256` if that is given.

    What was at the target moves to `backup`, if that is given. Raise StagingError if no source works.
    """
    draft = f"{_folder_of(target)}/.covey-{os.urandom(8).hex()}"
    problems = {}
    for source in sources:
        if source == target or not _may_exist(source):
            continue
        for attempt, pause in enumerate(_PAUSES, 1):
            time.sleep(pause)
            try:
                digest = _copy(source, draft, sha256, catalog, env, safe=attempt == len(_PAUSES))
                _install(draft, target, backup, env)
                return digest
            except Exception as error:
                problems[source] = f"{without_passwords(source)}: {_describe(error)}"
                _tell_user(f"transfer, attempt {attempt}: {problems[source]}")
                _discard(draft, env)
                if isinstance(error, ImportError) or _is_absent(error):
                    break
    cause = "; ".join(problems.values()) or f"it is not at {without_passwords(sources[0])}"
    raise StagingError("exit", f"cannot copy a file to {without_passwords(target)}: {cause}")


def _folder_of(location: str) -> str:
    return location.rpartition("/")[0]


def _may_exist(location: str) -> bool:
    return is_url(location) or os.path.exists(location)


def _open(location: str, mode: str, env: Environment, safe: bool = False) -> IO[bytes]:
    if not is_url(location):
        return open(location, mode)
    system, path = filesystem(location, env, safe)
    file: IO[bytes] = system.open(path, mode)
    return file


def _read_digest(location: str, env: Environment) -> str:
    digest = hashlib.sha256()
    with _open(location, "rb", env) as file:
        while data := file.read(_BLOCK_BYTES):
            digest.update(data)
    return digest.hexdigest()


def _copy(source: str, draft: str, sha256: str, catalog: Catalog, env: Environment, safe: bool) -> str:
    """Write the draft, read it back, and return its digest. Raise ValueError if that is not what it should be."""
    _make_folder(draft, env, safe)
    if not is_url(source) and not is_url(draft) and os.path.isdir(source):
        shutil.copytree(source, draft, symlinks=True)
        sent = catalog.digest(os.fsencode(source)) or ""
        arrived = catalog.digest(os.fsencode(draft))
    else:
        sent = _copy_file(source, draft, env, safe)
        arrived = _read_digest(draft, env)
    expected = sha256 or sent
    if arrived != sent or sent != expected:
        raise ValueError(f"the copy is corrupted: its SHA-256 is {arrived}, and should be {expected}")
    return sent


def _make_folder(of_file: str, env: Environment, safe: bool) -> None:
    folder = _folder_of(of_file)
    if not is_url(of_file):
        os.makedirs(folder or "/", exist_ok=True)
        return
    system, path = filesystem(folder, env, safe)
    if not system.isdir(path):
        system.makedirs(path, exist_ok=True)


def _copy_file(source: str, draft: str, env: Environment, safe: bool) -> str:
    """Copy a file, with its permission to be executed, and return the digest of what was read."""
    digest = hashlib.sha256()
    mode = 0
    with _open(source, "rb", env, safe) as reader, _open(draft, "wb", env, safe) as writer:
        if not is_url(source):
            mode = os.stat(source).st_mode
        elif hasattr(reader, "prefetch"):  # It is SFTP, which would otherwise wait for each 32 KiB.
            mode = reader.stat().st_mode  # type: ignore[attr-defined]
            if not safe:
                reader.prefetch()
        if hasattr(writer, "set_pipelined"):
            writer.set_pipelined(not safe)
        while data := reader.read(_SAFE_BLOCK_BYTES if safe else _BLOCK_BYTES):
            digest.update(data)
            writer.write(data)
    if mode & _EXECUTABLE_BITS and not is_url(draft):
        os.chmod(draft, os.stat(draft).st_mode | (mode & _EXECUTABLE_BITS))
    return digest.hexdigest()


def _install(draft: str, target: str, backup: str | None, env: Environment) -> None:
    if backup and (is_url(target) or os.path.lexists(target)):
        _rename(target, backup, env)
        _tell_user(f"{without_passwords(target)} was not covey's, and is now {without_passwords(backup)}")
    _rename(draft, target, env)


def _rename(old: str, new: str, env: Environment) -> None:
    if not is_url(old):
        if os.path.isdir(new) and not os.path.islink(new):
            shutil.rmtree(new)
        os.replace(old, new)
        return
    from fsspec import AbstractFileSystem

    system, old_path = filesystem(old, env)
    _, new_path = filesystem(new, env)
    if type(system).mv is AbstractFileSystem.mv:  # That would read `*`, `?` and `[` as a pattern.
        system.cp_file(old_path, new_path)
        system.rm_file(old_path)
    else:
        system.mv(old_path, new_path)


def _discard(draft: str, env: Environment) -> None:
    with suppress(Exception):
        if is_url(draft):
            system, path = filesystem(draft, env)
            system.rm_file(path)
        elif os.path.isdir(draft):
            shutil.rmtree(draft)
        else:
            os.unlink(draft)


def _is_absent(error: Exception) -> bool:
    """Tell whether an error means that there is no such file.

    fsspec calls an HTTP file missing whatever went wrong, and keeps the reason as the cause.
    """
    if not isinstance(error, FileNotFoundError):
        return False
    return not error.__cause__ or getattr(error.__cause__, "status", 0) == 404


def _describe(error: Exception) -> str:
    if isinstance(error, ImportError):
        return f"{error}; run `pip install '.[transfers]'` in covey's folder"
    if _is_absent(error):
        return "there is no such file"
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
    return without_passwords(str(cause) or type(cause).__name__)


def _tell_user(text: str) -> None:
    """Add a line to the task's standard error."""
    os.write(2, f"covey: {text}\n".encode(errors="replace"))
