"""`stack`: write the configuration of Prometheus, Alertmanager and Grafana into a folder."""

import hashlib
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

import msgspec

from exporter import __version__
from exporter.commands import stack_formats
from exporter.commands.settings import not_empty
from exporter.errors import StartupError, UsageError
from exporter.text import counted, printable
from exporter.web.address import checked_url
from exporter.web.token import write_private

_FORMATS = {"plain": stack_formats.plain, "kubernetes": stack_formats.kubernetes}
_DIGESTS = ".stack.json"
"""The digest of each file as it was written, which tells an edited file from an outdated one."""
_KUBERNETES_NAME = r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?"


def add_flags(parser: ArgumentParser) -> None:
    def matching(pattern: str, expected: str) -> Callable[[str], str]:
        def check(text: str) -> str:
            if not re.fullmatch(pattern, text):
                raise ArgumentTypeError(f"expected {expected}")
            return text

        return check

    add = parser.add_argument
    add("folder", metavar="DIR", type=not_empty, help="where the files go")
    add("--format", choices=_FORMATS, default="plain", help="default: plain")
    add(
        "--exporter-url",
        metavar="URL",
        action="append",
        default=[],
        help="the exporter's address; with the plain format, repeat it for several exporters; "
        "default: http://127.0.0.1:27519, or the Service's address",
    )
    add(
        "--grafana-url",
        metavar="URL",
        help="Grafana's address; without it alerts do not link there",
    )
    add("--webhook-url", metavar="URL", help="where Alertmanager posts pages and warnings")
    add("--force", action="store_true", help="replace files that you have edited")

    add = parser.add_argument_group("the plain format").add_argument
    for name, port in (("prometheus", 9090), ("alertmanager", 9093)):
        add(f"--{name}-port", type=_port, default=port, metavar="PORT", help=f"default: {port}")

    add = parser.add_argument_group("the kubernetes format").add_argument
    name_type = matching(_KUBERNETES_NAME, "lower-case letters, digits, dots and hyphens")
    add("--namespace", type=name_type, default="default", help="the namespace of the dumps' claim")
    add(
        "--dumps-claim",
        type=name_type,
        default="rollout-dumps",
        metavar="NAME",
        help="the PersistentVolumeClaim that holds the dumps; default: %(default)s",
    )
    add(
        "--image",
        type=not_empty,
        default=f"rollout-exporter:{__version__}",
        help="an image built from the project's Dockerfile; default: %(default)s",
    )
    add(
        "--user",
        type=matching("[1-9][0-9]*:[0-9]+", "two numbers such as 1000:1000, and not root"),
        default="10001:10001",
        metavar="UID:GID",
        help="a user who can read the dumps; default: %(default)s",
    )
    add(
        "--label",
        type=matching(r"[\w./-]+=[\w.-]*", "KEY=VALUE"),
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a label for every object, such as the one by which your Prometheus selects them",
    )


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise ArgumentTypeError("expected a number from 1 to 65535")
    return int(text)


def run(options: Namespace) -> int:
    options.folder = folder = Path(options.folder).expanduser().absolute()
    urls = (_public_url(url, "--exporter-url") for url in options.exporter_url)
    options.exporter_url = list(dict.fromkeys(urls))
    if options.grafana_url is not None:
        options.grafana_url = _public_url(options.grafana_url, "--grafana-url")
    # A webhook's address often holds a token, so the message does not repeat it.
    if options.webhook_url is not None and not re.fullmatch(r"https?://\S+", options.webhook_url):
        raise UsageError("--webhook-url: expected an address that starts with http:// or https://")
    try:
        stack = _FORMATS[options.format](options)
        if options.webhook_url is not None:
            stack.private.add(stack_formats.ALERTMANAGER_FILE)
        kept = _write(folder, stack, options.force)
    except OSError as error:
        raise StartupError(f"cannot write {error.filename or folder}: {error.strerror}") from None

    print(printable(f"Wrote {counted(len(stack.files) - len(kept), 'file')} to {folder}."))
    for name in kept:
        print(f"Kept {name}, which you have edited. --force replaces it.")
    if stack_formats.GRAFANA_FILE in kept:
        print("Keep its [auth.anonymous] off: every visitor of Grafana can read the transcripts.")
    print(f"\n{stack.instructions}\n")
    if options.webhook_url is None and stack_formats.ALERTMANAGER_FILE not in kept:
        print(
            "Alerts go nowhere yet: pass --webhook-url, "
            f"or add a receiver to {stack_formats.ALERTMANAGER_FILE}."
        )
    if options.grafana_url is None:
        print("Alerts do not link to Grafana. If you run it, pass --grafana-url.")
    return 0


def _public_url(url: str, flag: str) -> str:
    """An address that ends up in links and in alert templates."""
    if re.search(r"//[^/]*@", url):
        raise UsageError(f"{flag}: leave out the user and password, which every link would show")
    if re.search(r"[\s\"{}$]", url):
        raise UsageError(f"{flag} {url}: percent-encode spaces, quotes, braces and dollar signs")
    return checked_url(url, flag)


def _write(folder: Path, stack: stack_formats.Stack, force: bool) -> list[str]:
    """Returns the names of the edited files, which stay as they are."""
    try:
        digests = msgspec.json.decode((folder / _DIGESTS).read_bytes(), type=dict[str, str])
    except (FileNotFoundError, msgspec.DecodeError):
        digests = {}
    kept = []
    for name, text in stack.files.items():
        path, content = folder / name, text.encode(errors="surrogateescape")
        ours = (digests.get(name), _digest(content))
        if not force and path.exists() and _digest(path.read_bytes()) not in ours:
            kept.append(name)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        (write_private if name in stack.private else Path.write_bytes)(path, content)
        digests[name] = _digest(content)
    (folder / _DIGESTS).write_bytes(msgspec.json.encode(digests))
    return kept


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
