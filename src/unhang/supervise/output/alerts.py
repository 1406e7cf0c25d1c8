"""Sends verdicts through Apprise, from a thread that the job never waits for."""

from __future__ import annotations

import importlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from unhang.collect.background import Background
from unhang.diagnose.verdict import Verdict

_LAST_WAIT_S, _WAITING = 2, 32
_FOR_PROGRAMS = ("restart", "end")  # A person has had the verdict, and needs no second message.


class CannotNotify(Exception):
    pass


class Alerts:
    def __init__(self, urls: Sequence[str], complain: Callable[[str], None]) -> None:
        """A URL may hold a secret, so no message quotes one."""
        try:
            apprise = importlib.import_module("apprise")
        except ImportError as error:
            raise CannotNotify("--notify needs Apprise: `pip install apprise`") from error
        logging.getLogger("apprise").disabled = True
        self._targets: Any = apprise.Apprise()
        for url in urls:
            if not (self._targets.add(url) or self._targets.add(re.sub(r"^http", "json", url))):
                scheme = f"{url.partition(':')[0][:20]}://" if "://" in url else "that"
                raise CannotNotify(f"--notify: Apprise cannot use {scheme} URL")
        self._complain: Callable[[str], None] | None = complain
        self._sender = Background(_WAITING)
        self.job_id = ""
        # Only Apprise's target for plain JSON takes more fields.
        self._plain = {id(it): it.payload_extras for it in self._targets if _is_json(it)}

    def send(
        self,
        title: str,
        body: str,
        event: str,
        verdict: Verdict | None = None,
        more: Mapping[str, object] | None = None,
    ) -> None:
        fields = {"time": time.time(), **(more or {})}
        fields |= json.loads(verdict.to_json()) if verdict else {}
        fields |= {"event": event, "job_id": self.job_id, "host": os.uname().nodename}
        self._sender.submit(lambda: self._deliver(title, body, fields))

    def close(self) -> None:
        if not self._sender.drain(_LAST_WAIT_S):
            self._fail()

    def _deliver(self, title: str, body: str, fields: dict[str, Any]) -> None:
        is_for_all = fields["event"] not in _FOR_PROGRAMS
        targets = [it for it in self._targets if is_for_all or id(it) in self._plain]
        for target in filter(_is_json, targets):
            target.payload_extras = fields | self._plain[id(target)]
        chosen = type(self._targets)(targets)
        if targets and not chosen.notify(body, title, _type_of(fields), body_format="text"):
            self._fail()

    def _fail(self) -> None:
        complain, self._complain = self._complain, None
        if complain is not None:
            complain("--notify: a message could not be delivered.")


def _type_of(fields: dict[str, Any]) -> str:
    if fields["event"] == "end" and fields["cause"] == "none":
        return "warning" if fields["warnings"] else "success"
    return {"note": "info", "failure": "failure", "end": "failure"}.get(fields["event"], "warning")


def _is_json(target: object) -> bool:
    return type(target).__name__ == "NotifyJSON"
