"""Fetches one file of a project from the user's package indexes. Runs nothing that it fetches."""

import base64
import hashlib
import netrc
import os
import re
import shutil
import ssl
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from html.parser import HTMLParser
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from hvdnb.errors import SetupError
from hvdnb.system.files import appearing_whole
from hvdnb.toolchain.horovod.indexes import IndexSettings, configured_indexes

_TIMEOUT = 30


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download(
    project: str,
    choose: Callable[[list[str]], str | None],
    destination: Path,
    *,
    remedy: str,
    sha256: str | None = None,
) -> None:
    """Saves the file that `choose` picks from the first listing where it picks a sound one."""
    settings = configured_indexes()
    failures = []
    for page in settings.pages(project):
        try:
            links = _links(page, settings)
            name = choose(list(links))
            if name is None:
                raise ValueError("it lists no suitable file")
            url, fragment = urldefrag(links[name])
            listed = fragment.removeprefix("sha256=") if fragment.startswith("sha256=") else None
            with appearing_whole(destination) as draft:
                with _open(url, page, settings) as response, draft.open("wb") as file:
                    shutil.copyfileobj(response, file)
                expected, actual = sha256 or listed, sha256_of(draft)
                if expected and actual != expected:
                    raise ValueError(f"its {name} has sha256 {actual}, not {expected}")
            return
        except (OSError, ValueError, HTTPException) as error:
            failures.append(f"    {page}: {getattr(error, 'reason', error)}")
    tried = "\n".join(failures) or "    pip or uv is configured to use no index."
    raise SetupError(f"{project} could not be downloaded:\n{_without_credentials(tried)}\n{remedy}")


def _without_credentials(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if tag == "a" and (target := attributes.get("href")) and "data-yanked" not in attributes:
            self.targets.append(target)


def _links(page: str, settings: IndexSettings) -> dict[str, str]:
    """File name to URL, for a folder, a single file or a page of links."""
    if not page.startswith(("http://", "https://")):
        local = unquote(urlsplit(page).path) if page.startswith("file:") else page
        path = Path(local).expanduser().absolute()
        if (path / "index.html").is_file():
            path /= "index.html"
        if path.suffix != ".html":
            files = [path] if path.is_file() else path.iterdir()
            return {file.name: file.as_uri() for file in files}
        page = path.as_uri()
    anchors = _Anchors()
    with _open(page, page, settings) as response:
        anchors.feed(response.read().decode(errors="replace"))
        base = getattr(response, "url", page)  # after redirects
    urls = [urljoin(base, target) for target in anchors.targets]
    return {unquote(urlsplit(url).path.rpartition("/")[2]): url for url in urls}


def _credentials(url: str, page: str) -> str | None:
    target = urlsplit(url)
    for source in (target, urlsplit(page)):
        # The index's password is for the index, not for other hosts that it links to.
        same_server = (source.scheme, source.hostname, source.port) == (
            target.scheme,
            target.hostname,
            target.port,
        )
        if same_server and source.username is not None:
            return f"{unquote(source.username)}:{unquote(source.password or '')}"
    with suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(target.hostname or ""):
            return f"{entry[0]}:{entry[2]}"
    return None


def _tls(url: str, settings: IndexSettings) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if settings.certificate:
        context.load_verify_locations(settings.certificate)
    if settings.client_certificate:
        context.load_cert_chain(settings.client_certificate)
    parts = urlsplit(url)
    if {parts.hostname, parts.netloc} & set(settings.trusted_hosts):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _open(url: str, page: str, settings: IndexSettings) -> IO[bytes]:
    bare = _without_credentials(url)
    request = urllib.request.Request(bare, headers={"Accept": "text/html, */*;q=0.1"})
    if bare.startswith("file:"):
        return urllib.request.urlopen(request)
    if credentials := _credentials(url, page):
        token = base64.b64encode(credentials.encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    proxies = dict.fromkeys(("http", "https"), settings.proxy) if settings.proxy else None
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler(proxies),
        urllib.request.HTTPSHandler(context=_tls(bare, settings)),
    )
    return opener.open(request, timeout=_TIMEOUT)
