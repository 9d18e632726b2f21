"""Fetches one file of a project from the user's package indexes. Runs nothing that it fetches."""

import hashlib
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvdnb.errors import SetupError
from hvdnb.system.files import appearing_whole
from hvdnb.toolchain.horovod.indexes import IndexSettings, configured_indexes

_TIMEOUT = 30
_TRIES = 3


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download(
    requirement: str, destination: Path, *, remedy: str, sha256: str | None = None
) -> None:
    """Saves the best match from the first place that has a sound one.

    That is a wheel if `destination` is named like one, and otherwise a source release.
    """
    # They take a while to load, and most starts download nothing.
    from httpx2 import HTTPError

    settings, failures = configured_indexes(), []
    kind = "only_binary" if destination.suffix == ".whl" else "no_binary"
    places = [("find_links", place) for place in settings.find_links]
    places += [("index_urls", place) for place in settings.indexes()]
    for role, place in places:
        try:
            with _naming_netrc(), _client(settings, place) as client:
                _fetch(client, {role: [place], kind: [":all:"]}, requirement, destination, sha256)
            return
        except (OSError, ValueError, HTTPError) as error:
            failures.append(f"    {place}: {error}")
    tried = "\n".join(failures) or "    pip or uv is configured to use no index."
    tried = re.sub(r"://[^/\s]*@", "://", tried)  # Passwords.
    raise SetupError(f"{requirement} could not be downloaded:\n{tried}\n{remedy}")


@contextmanager
def _naming_netrc() -> Iterator[None]:
    """Unless it is named, Python refuses a ~/.netrc that others can read. pip takes it."""
    is_named = "NETRC" in os.environ
    os.environ.setdefault("NETRC", os.path.expanduser("~/.netrc"))
    try:
        yield
    finally:
        if not is_named:
            del os.environ["NETRC"]


def _fetch(
    client: Any, search: dict[str, Any], requirement: str, destination: Path, sha256: str | None
) -> None:
    from httpx2 import NetworkError, RemoteProtocolError
    from unearth import PackageFinder

    for tries_left in reversed(range(_TRIES)):
        try:
            if not (best := PackageFinder(client, **search).find_best_match(requirement).best):
                raise ValueError("it lists no suitable file, or refuses the request")
            _save(client, best.link, destination, sha256)
            return
        except (NetworkError, RemoteProtocolError):  # Not a timeout, which has taken long enough.
            if not tries_left:
                raise


def _client(settings: IndexSettings, place: str) -> Any:
    import certifi
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    class Client(PyPIClient):
        def iter_secure_origins(self) -> Iterator[tuple[str, str, str]]:
            """Like uv, and unlike pip, this takes an index on plain HTTP."""
            yield "*", "*", "*"

    tls = ssl.create_default_context()
    tls.load_verify_locations(certifi.where())  # A Python from uv may not find the system's.
    if settings.certificate:
        tls.load_verify_locations(settings.certificate)
    if settings.client_certificate:
        tls.load_cert_chain(settings.client_certificate)
    return Client(
        trusted_hosts=settings.trusted_hosts,
        verify=tls,
        proxy=settings.proxy,
        auth=MultiDomainBasicAuth(prompting=False, index_urls=[place]),
        timeout=_TIMEOUT,
        follow_redirects=True,
    )


def _save(client: Any, link: Any, destination: Path, sha256: str | None) -> None:
    expected = sha256 or (link.hash_option or {}).get("sha256", [None])[0]
    with appearing_whole(destination) as draft:
        with client.get_stream(link.normalized) as response, draft.open("wb") as file:
            response.raise_for_status()
            file.writelines(response.iter_bytes())
        if expected and (actual := sha256_of(draft)) != expected:
            raise ValueError(f"its {link.filename} has sha256 {actual}, not {expected}")
