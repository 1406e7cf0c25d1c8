"""What unhang's own loader calls, if it finds this module loaded. The two may differ in version."""

from __future__ import annotations

from . import crashes, layout, samples
from .link import link
from .responder import responder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..compat.patching import Function

send_event = link.send
tell = send_event  # The loader of an earlier release calls it by this name.


def steps() -> int:
    return link.slots[layout.STEPS]


def on_rescue_request(rescue: Function) -> None:
    """The probe's thread calls it before the supervisor ends the job. It must not block."""
    responder.rescuers.append(rescue)


def worker_started(crash_file: int) -> None:
    """The loader reads its workers' crashes itself, and passes on those it does not survive."""
    samples.worker_started(None)
    crashes.crash_log.redirect(crash_file)
