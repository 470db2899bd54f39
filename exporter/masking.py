"""Keeps keys, tokens and passwords out of the text that leaves the exporter unasked.

Labels, alerts, notifications and the log reach people who may not read the dumps.
"""

import re
from functools import lru_cache
from urllib.parse import unquote

from exporter.text import printable

MASK = "***"

_NAME = r"(?:key|token|secret|password|passwd|pwd|credentials?|authorization|signature)"
_SURE_NAME = r"(?:api[ _-]?key|secret|password|passwd)"
_VALUE = r"""[^\s"'&,;)\]}<>]"""
_OPAQUE = rf"(?={_VALUE}{{0,64}}\d)(?={_VALUE}{{0,64}}[a-z])[\w+/.~=*-]{{8}}{_VALUE}*"
_REST = r"[\w*-]{6,}(?:\.[\w-]+)*"
_SURE_PREFIX = r"sk-|[sr]k_(?:live|test)_|github_pat_|glpat-|xox[a-z]-|A[KS]IA|AIza|ya29\.|eyJ"
# A dataset or a reason can start with these too.
_LIKELY_PREFIX = r"hf_|gh[pousr]_|gsk_|xai-|nvapi-|pplx-|tvly-|r8_|e2b_|tgp_|wandb_v1_|dckr_pat_"
# In each, the group is what stays, and the rest of the match is the secret.
_SECRETS = [
    re.compile(pattern)
    for pattern in (
        # A URL's user and password, also where the text was cut short within them.
        r"(://)(?:[^\s/]+(?=@)|[^\s/:]*:[^\s/]*(?=…))",
        r"(?i)(://(?:hooks\.slack\.com/\w+/|discord\.com/api/webhooks/|api\.telegram\.org/bot))\S+",
        rf"(?i)([?&](?:[\w-]{{0,32}}{_NAME}|sig|auth|code)=){_VALUE}+",
        rf"(?i)(\b(?:bearer|basic) +){_OPAQUE}",
        rf"""(?i)(authorization["']?[:=] *["']?\w+ +){_VALUE}{{8,}}""",
        # After these names any value is a secret. After the others it must look like one.
        rf"""(?i)({_SURE_NAME}(?:=|["']: *|: *(?=["']))["']?){_VALUE}+""",
        rf"""(?i)({_NAME}(?: provided| is)?["']?[ :=]{{1,3}}["']?){_OPAQUE}""",
        rf"()(?<![A-Za-z0-9])(?:{_SURE_PREFIX})(?=[\w-]{{0,64}}[0-9A-Z]|[\w-]{{20}}){_REST}",
        rf"()(?<![A-Za-z0-9])(?:{_LIKELY_PREFIX})(?=[\w-]{{0,40}}[A-Za-z0-9]{{20}}){_REST}",
        # No word, and no id in hexadecimal, is this long and this mixed.
        r"()(?<![A-Za-z0-9])(?=[A-Za-z]*\d[A-Za-z0-9]*?[A-Za-z]\d)(?=[A-Z0-9]*[a-z])(?=[a-z0-9]*[A-Z])"
        r"[A-Za-z0-9]{32,}",
    )
]
_ERROR_CLASS = re.compile(r"\b[A-Z]\w{0,60}(?:Error|Exception|Timeout)\b")
_ERROR_HEAD = re.compile(r"([A-Za-z][\w.]*(?: [A-Za-z]+){0,2}) ?[:(]|([A-Za-z][\w.]*)$")
_LONGEST_KEPT = 1024


def masked(text: str) -> str:
    return _masked_once(text) if len(text) <= _LONGEST_KEPT else _masked(text)


def _masked(text: str) -> str:
    for secret in _SECRETS:
        text = secret.sub(rf"\1{MASK}", text)
    return text


_masked_once = lru_cache(maxsize=4096)(_masked)


def masked_link(url: str) -> str:
    """Without the parameters that hold a secret, so that it still opens, on a wider choice."""
    page, _, query = url.partition("?")
    values = ((each, unquote(each.partition("=")[2])) for each in query.split("&"))
    kept = "&".join(each for each, value in values if masked(value) == value)
    return re.sub("(?<=://)[^/]*@", "", page) + (f"?{kept}" if kept else "")


def error_type(error: str) -> str:
    """What kind of error a text reports, as in `Type: text`, `Type(text)` or a traceback."""
    error = error.strip()
    if error.startswith("Traceback"):
        error = next((line for line in reversed(error.splitlines()) if _ERROR_HEAD.match(line)), "")
    start = error[:_LONGEST_KEPT]
    if head := _ERROR_HEAD.match(start):
        return head[1] or head[2]
    return named[0] if (named := _ERROR_CLASS.search(start)) else "error"


def masked_line(text: str) -> str:
    """Text from a dump, made fit for a terminal, a log or a message."""
    return printable(masked(text))
