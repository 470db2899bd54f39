"""One --notify URL, and what it takes for Apprise to reach each recipient once and to resolve."""

import hashlib
import logging
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import msgspec

from exporter.errors import UsageError
from exporter.masking import masked

# What Apprise's pagers call the key that ties an end to its start: PagerDuty and most others,
# Opsgenie and Jira, Splunk On-Call, and SIGNL4.
_KEY_NAMES = ("dedup", "alias", "entity_id", "external_id")

# Most services go by Apprise's type of message. These have a setting, which a warning turns down.
_LOW_URGENCY: dict[str, tuple[str, Callable[[Any], object]]] = {
    "Gotify": ("priority", lambda own: min(own, 3)),
    "Jira": ("priority", lambda own: max(own, 4)),
    "Opsgenie": ("priority", lambda own: max(own, 4)),
    "PagerTree": ("urgency", lambda own: own if own == "silent" else "low"),
    "Pager Duty": ("severity", lambda own: own if own == "info" else "warning"),
    "Pushover": ("priority", lambda own: min(own, -1)),
    "ntfy": ("priority", lambda own: own if own == "min" else "low"),
}


class Message(msgspec.Struct, eq=False):
    """One notification."""

    title: str
    body: str
    is_end: bool
    key: str = ""
    """Shared by an alert's start and its end."""
    reached: list[str] = []
    """Digests of the recipients that have it, since a recipient's name can be a secret."""
    reached_at: float = 0.0
    is_warning: bool = False


class Receiver:
    """The URL is a secret, so only the service's name is ever shown."""

    def __init__(self, url: str, position: int) -> None:
        try:
            import apprise
        except ImportError:
            raise UsageError(
                "--notify needs the `notify` extra; install it with: pip install apprise"
            ) from None
        # Their messages can quote the URL.
        for library in ("apprise", "urllib3"):
            logging.getLogger(library).setLevel(logging.CRITICAL + 1)
        service: Any = apprise.Apprise.instantiate(url, apprise.AppriseAsset(async_mode=False))
        if not service:
            raise UsageError(
                f"--notify: URL {position} is not one that Apprise knows; they look like "
                "slack://TOKEN_A/TOKEN_B/TOKEN_C, ntfys://TOPIC or json://HOST:PORT/PATH"
            )
        if not hasattr(service, "mark_delivered"):
            raise UsageError("--notify needs Apprise 2.4 or newer: pip install --upgrade apprise")
        self.name = f"receiver {position} ({service.service_name})"
        self.digest = _digest(url)
        self._service, self._apprise = service, apprise.Apprise(service)
        self._own_keys = {n: getattr(service, n) for n in _KEY_NAMES if hasattr(service, n)}
        self.keeps_alerts_open = bool(self._own_keys)
        # By default PagerDuty would take an end for another incident.
        if self._own_keys and getattr(service, "action", None) == "trigger":
            service.action = "map"
        self._urgency = None
        if setting := _LOW_URGENCY.get(str(service.service_name)):
            own = getattr(service, setting[0])
            self._urgency = setting[0], own, setting[1](own)
        if "alias" in self._own_keys:
            _close_by_alias(service)

    def send(self, message: Message) -> bool:
        """Whether every recipient has it now. Adds those that took it to `message.reached`."""
        service, earlier = self._service, set(message.reached)
        for name, own in self._own_keys.items():
            setattr(service, name, "/".join(filter(None, (own, message.key))) or None)

        # Apprise asks these about each recipient, but by itself remembers only within one call.
        def is_delivered(key: object, per_message: bool = False) -> bool:
            within_call = type(service).is_delivered(service, key, per_message)
            return within_call or _digest(repr(key)) in earlier

        def mark_delivered(key: object, per_message: bool = False) -> None:
            type(service).mark_delivered(service, key, per_message)
            message.reached.append(_digest(repr(key)))

        service.is_delivered, service.mark_delivered = is_delivered, mark_delivered
        # Pagers resolve only on a success.
        kind = "success" if message.is_end else "warning" if message.is_warning else "failure"
        if self._urgency:
            name, own, low = self._urgency
            setattr(service, name, low if message.is_warning else own)
        body = masked(message.body)
        return bool(self._apprise.notify(body, message.title, kind, body_format="text"))


def _close_by_alias(service: Any) -> None:
    """Apprise would name an Opsgenie alert by the id of the request that made it.

    Opsgenie has no alert of that id, and a restart would forget it.
    """
    fetch = service._fetch
    service._fetch = lambda method, url, payload, params=None: fetch(
        method, url, payload, params and {"identifierType": "alias"}
    )
    service.store.get = lambda *_: [quote(service.alias, safe="")] if service.alias else []
    # Opsgenie drops a second alert of one alias, so the first names all responders.
    service.batch_size = service.default_batch_size


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
