"""Copying a file between paths and URLs, with proof that it arrived.

A copy is written beside its target, read back and hashed, and only then given the target's name. A source is tried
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
_PAUSES = (0, 0.25, 1)
_BLOCK, _SAFE_BLOCK = 4 << 20, 32 << 10
_STALL = 60
_VERSION = ("size", "ETag", "Last-Modified", "LastModified", "mtime")
_silent: set[str] = set()  # hosts that were asked for a version in vain; a plan would wait for each of their files


def is_url(source: str) -> bool:
    return _URL.match(source) is not None


def host_of(url: str) -> str:
    return url.split("/")[2]


def join(base: str, name: bytes) -> str:
    return f"{base.rstrip('/')}/{quote(name) if base.startswith('http') else os.fsdecode(name)}"


def shown(text: str) -> str:
    return re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)


def filesystem(url: str, env: Environment, safe: bool = False) -> tuple[Any, str]:
    """Connections are kept for later calls, unless `safe`."""
    if env is not os.environb and os.environb != env:  # Clients look for their credentials there.
        os.environb.clear()
        os.environb.update(env)
    import fsspec

    scheme, _, rest = url.partition("://")
    options: dict[str, Any] = {"skip_instance_cache": safe}
    if scheme in ("sftp", "scp", "ssh"):
        from covey.files.sftp import connect

        return connect(rest, safe)
    if scheme in ("http", "https"):
        import aiohttp

        timeout = aiohttp.ClientTimeout(connect=_STALL, sock_read=_STALL)
        headers = {"Accept-Encoding": "identity"}
        if safe:
            headers |= {"Cache-Control": "no-cache", "Connection": "close"}
        options |= {"block_size": 0, "headers": headers, "client_kwargs": {"timeout": timeout, "trust_env": True}}
        return fsspec.filesystem("http", **options), url
    return fsspec.core.url_to_fs(url, **options)  # type: ignore[no-any-return]


def _open(location: str, mode: str, env: Environment, safe: bool = False) -> IO[bytes]:
    if not is_url(location):
        return open(location, mode)
    system, path = filesystem(location, env, safe)
    return system.open(path, mode)  # type: ignore[no-any-return]


def version_of(url: str, env: Environment) -> str:
    """Text that changes with a remote file. None of it if the file cannot be reached."""
    if host_of(url) in _silent:
        return ""
    try:
        system, path = filesystem(url, env)
        system.invalidate_cache()
        info = system.info(path)
    except (ConnectionError, TimeoutError):
        _silent.add(host_of(url))
        return ""
    except Exception:  # Each protocol has errors of its own.
        return ""
    return " ".join([shown(url), *(str(info[key]) for key in _VERSION if key in info)])


def digest_of(location: str, catalog: Catalog, env: Environment) -> str | None:
    if not is_url(location):
        return catalog.digest(os.fsencode(location))
    try:
        return _read_digest(location, env)
    except FileNotFoundError:
        return None
    except Exception as error:
        raise StagingError("exit", f"cannot read {shown(location)}: {_describe(error)}") from None


def _read_digest(location: str, env: Environment) -> str:
    digest = hashlib.sha256()
    with _open(location, "rb", env) as file:
        while data := file.read(_BLOCK):
            digest.update(data)
    return digest.hexdigest()


def transfer(
    sources: list[str], target: str, sha256: str, catalog: Catalog, env: Environment, spare: str | None = None
) -> str:
    """Give the file's digest, which must be `sha256` if there is one. What was at the target moves to `spare`."""
    partial = f"{target.rpartition('/')[0]}/.covey-{os.urandom(8).hex()}"
    problems = {}
    for source in sources:
        if source == target or not (is_url(source) or os.path.exists(source)):
            continue
        for attempt, pause in enumerate(_PAUSES, 1):
            time.sleep(pause)
            try:
                digest = _copy(source, partial, sha256, catalog, env, attempt == len(_PAUSES))
                if (spare and is_url(target)) or (spare and os.path.lexists(target)):
                    _rename(target, spare, env)
                    _say(f"{shown(target)} was not covey's, and is now {shown(spare)}")
                _rename(partial, target, env)
                return digest
            except Exception as error:
                problems[source] = f"{shown(source)}: {_describe(error)}"
                _say(f"transfer, attempt {attempt}: {problems[source]}")
                _discard(partial, env)
                if isinstance(error, ImportError) or _is_absent(error):
                    break
    why = "; ".join(problems.values()) or f"it is not at {shown(sources[0])}"
    raise StagingError("exit", f"cannot copy a file to {shown(target)}: {why}")


def _copy(source: str, partial: str, sha256: str, catalog: Catalog, env: Environment, safe: bool) -> str:
    folder = partial.rpartition("/")[0]
    if is_url(partial):
        system, path = filesystem(folder, env, safe)
        if not system.isdir(path):
            system.makedirs(path, exist_ok=True)
    else:
        os.makedirs(folder or "/", exist_ok=True)
    if not is_url(source) and not is_url(partial) and os.path.isdir(source):
        shutil.copytree(source, partial, symlinks=True)
        sent, arrived = catalog.digest(os.fsencode(source)) or "", catalog.digest(os.fsencode(partial))
    else:
        sent, arrived = _stream(source, partial, env, safe), _read_digest(partial, env)
    if arrived != sent or sent != (sha256 or sent):
        raise ValueError(f"the copy is corrupted: its SHA-256 is {arrived}, and should be {sha256 or sent}")
    return sent


def _stream(source: str, partial: str, env: Environment, safe: bool) -> str:
    digest, mode = hashlib.sha256(), 0
    with _open(source, "rb", env, safe) as reader, _open(partial, "wb", env, safe) as writer:
        if not is_url(source):
            mode = os.stat(source).st_mode
        elif hasattr(reader, "prefetch"):  # SFTP, which would otherwise wait for each 32 KiB
            mode = reader.stat().st_mode  # type: ignore[attr-defined]
            if not safe:
                reader.prefetch()
        if hasattr(writer, "set_pipelined"):
            writer.set_pipelined(not safe)
        while data := reader.read(_SAFE_BLOCK if safe else _BLOCK):
            digest.update(data)
            writer.write(data)
    if mode & 0o111 and not is_url(partial):
        os.chmod(partial, os.stat(partial).st_mode | mode & 0o111)
    return digest.hexdigest()


def _rename(old: str, new: str, env: Environment) -> None:
    if is_url(old):
        from fsspec import AbstractFileSystem

        (system, path), (_, wanted) = filesystem(old, env), filesystem(new, env)
        if type(system).mv is AbstractFileSystem.mv:  # That would read `*`, `?` and `[` as a pattern.
            system.cp_file(path, wanted)
            system.rm_file(path)
        else:
            system.mv(path, wanted)
        return
    if os.path.isdir(new) and not os.path.islink(new):
        shutil.rmtree(new)
    os.replace(old, new)


def _discard(partial: str, env: Environment) -> None:
    with suppress(Exception):
        if is_url(partial):
            system, path = filesystem(partial, env)
            system.rm_file(path)
        else:
            shutil.rmtree(partial) if os.path.isdir(partial) else os.unlink(partial)


def _is_absent(error: Exception) -> bool:
    """fsspec calls an HTTP file missing whatever went wrong, and keeps the reason as the cause."""
    return isinstance(error, FileNotFoundError) and (
        not error.__cause__ or getattr(error.__cause__, "status", 0) == 404
    )


def _describe(error: Exception) -> str:
    if isinstance(error, ImportError):
        return f"{error}; run `pip install '.[transfers]'` in covey's folder"
    if _is_absent(error):
        return "there is no such file"
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
    return shown(str(cause) or type(cause).__name__)


def _say(text: str) -> None:
    os.write(2, f"covey: {text}\n".encode(errors="replace"))
