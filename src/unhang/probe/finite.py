"""`--check-finite`: reports the first loss or weight that is NaN or infinite, with its batch.

On a GPU the answer is copied to pinned memory, and read at a later step once it has arrived.
"""

from __future__ import annotations

import sys
from collections import deque

from ..compat import cuda, loading, saving
from ..compat.patching import attempt, observe
from . import layout, loaders, samples, stacks
from .link import link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ANSWERS = 4096  # That may be on their way from the GPU.
_LOSSES_IN_A_ROW = 100  # A loss scaler that skips so many steps will not recover.
_READ_AHEAD, _LOADERS, _KEYS = 4, 16, 1024


class _Check:
    """`kind` is "loss", or "weight" after a step, or "skip" where a scaler may have left it out."""

    def __init__(self, kind: str, about: dict[str, Any], is_bad: Any, event: Any) -> None:
        self.kind, self.about, self.is_bad, self.event = kind, about, is_bad, event


class _Pass:
    """Over one loader. A framework may take a batch ahead, which shows at the first loss."""

    def __init__(self) -> None:
        self.batches: deque[tuple[Any, Any]] = deque(maxlen=_READ_AHEAD + 1)  # Dataset and keys.
        self._ahead = 0

    def in_use(self) -> list[tuple[Any, Any]]:
        self._ahead = self._ahead or len(self.batches)
        return list(self.batches)[-self._ahead :] if self._ahead <= _READ_AHEAD else []


class FiniteCheck:
    def __init__(self, torch: Any) -> None:
        self._torch, self._is_over = torch, False
        self._waiting: deque[_Check] = deque()
        self._pinned: Any = None
        self._count = self._bad_in_a_row = 0
        self._bad_loss: dict[str, Any] | None = None  # The latest since the last step.
        self._taken: dict[_Pass, int] = {}  # How many batches, since the last loss.
        self._used: list[_Pass] = []
        self._accumulated: deque[list[Any]] = deque(maxlen=_KEYS)  # Each loss's batches.
        self._has_scaler = False
        self._were_finite: dict[tuple[int, Any], Any] = {}

    def install(self) -> None:
        torch, hooks = self._torch, sys.modules["torch.optim.optimizer"]

        def backward(tensors: Any, *_args: Any, **_kwargs: Any) -> None:
            if not torch.compiler.is_compiling():
                self._guarded(self._check_loss, tensors)

        def before_step(optimizer: Any, _args: object, _kwargs: object) -> None:
            if not torch.compiler.is_compiling():
                self._guarded(self._note_infinite_by_design, optimizer)

        def after_step(optimizer: Any, _args: object, _kwargs: object) -> None:
            if not torch.compiler.is_compiling():
                self._guarded(self._check_weights, optimizer)

        for function in backward, before_step, after_step:
            attempt(saving.never_compile, torch, function)
        observe(torch.autograd, "backward", before=backward)
        hooks.register_optimizer_step_pre_hook(before_step)
        hooks.register_optimizer_step_post_hook(after_step)
        observe(torch.amp.GradScaler, "step", before=self._note_scaler)
        loading.remember_keys()
        loaders.batch_observers.append(self._note_batch)

    def _guarded(self, check: Any, subject: Any) -> None:
        def run() -> bool:
            if not (cuda.is_initialized() and self._torch.cuda.is_current_stream_capturing()):
                with self._torch.no_grad():
                    check(subject)
                self._read_answers()
            return True

        if not self._is_over and attempt(run) is None:
            self._is_over = True
            link.send("unchecked", {})

    def _note_batch(self, iterator: Any, is_first: bool) -> None:
        own = vars(iterator)
        latest = own["_unhang_pass"] = _Pass() if is_first else own.get("_unhang_pass", _Pass())
        latest.batches.append(loading.last_keys(iterator))
        self._taken[latest] = self._taken.pop(latest, 0) + 1
        if len(self._taken) > _LOADERS:
            del self._taken[next(iter(self._taken))]

    def _note_scaler(self, scaler: Any, *_args: Any, **_kwargs: Any) -> None:
        self._has_scaler |= scaler.is_enabled()

    def _about(self, step: int) -> dict[str, Any]:
        """A loader that has given many batches since the last loss was an evaluation's."""
        if self._taken:
            self._used = [each for each, count in self._taken.items() if count <= _READ_AHEAD]
            self._taken = {}
        batches = [batch for each in self._used for batch in each.in_use() or [(None, [])]]
        known = batches if all(keys for _, keys in batches) else []
        return {"step": step, "batches": known, "frames": stacks.stack(sys._getframe())}

    def _check_loss(self, tensors: Any) -> None:
        loss = tensors[0] if isinstance(tensors, (tuple, list)) and tensors else tensors
        if isinstance(loss, self._torch.Tensor) and loss.numel() == 1:
            is_bad = ~_local(loss).isfinite().all()
            self._ask("loss", about := self._about(link.slots[layout.STEPS] + 1), is_bad)
            self._accumulated.append(about["batches"])

    def _weights(self, optimizer: Any) -> dict[tuple[int, Any], list[Any]]:
        found: dict[tuple[int, Any], list[Any]] = {}
        for group in optimizer.param_groups:
            for weight in map(_local, group["params"]):
                if weight.numel() and weight.is_floating_point() and not weight.is_sparse:
                    found.setdefault((id(optimizer), weight.device), []).append(weight)
        return found

    def _note_infinite_by_design(self, optimizer: Any) -> None:
        """Such as a mask of -inf."""
        for key, weights in self._weights(optimizer).items():
            if len(self._were_finite.get(key, ())) != len(weights):
                self._were_finite[key] = saving.are_finite(self._torch, weights)

    def _check_weights(self, optimizer: Any) -> None:
        kind = "skip" if hasattr(optimizer, "found_inf") else "weight"
        about = self._about(link.slots[layout.STEPS])
        if self._accumulated:  # Any of them may have spoilt the gradients.
            every = {id(batch): batch for own in self._accumulated for batch in own}
            about["batches"] = list(every.values()) if all(self._accumulated) else []
            self._accumulated.clear()
        for key, weights in self._weights(optimizer).items():
            turned = self._were_finite[key] & ~saving.are_finite(self._torch, weights)
            self._ask(kind, about, turned.any())

    def _ask(self, kind: str, about: dict[str, Any], is_bad: Any) -> None:
        torch, event = self._torch, None
        if is_bad.device.type == "cuda" and len(self._waiting) < _ANSWERS:
            if self._pinned is None:
                self._pinned = torch.zeros(_ANSWERS, dtype=bool, device="cpu", pin_memory=True)
            self._count += 1
            event, stream = torch.cuda.Event(), torch.cuda.current_stream(is_bad.device)
            is_bad = self._pinned[self._count % _ANSWERS].copy_(is_bad, non_blocking=True)
            event.record(stream)
        if is_bad.device.type == "cpu":
            self._waiting.append(_Check(kind, about, is_bad, event))

    def _read_answers(self) -> None:
        waiting = self._waiting
        while waiting and not self._is_over and (not waiting[0].event or waiting[0].event.query()):
            check = waiting.popleft()
            self._take(check.kind, check.about, bool(check.is_bad))

    def _take(self, kind: str, about: dict[str, Any], is_bad: bool) -> None:
        """A loss counts once the optimizer has taken a step on it, which no loss scaler allows."""
        if kind == "loss":
            self._bad_in_a_row = self._bad_in_a_row + 1 if is_bad else 0
            self._bad_loss = about if self._bad_in_a_row == 1 else self._bad_loss
            if self._bad_in_a_row == _LOSSES_IN_A_ROW:
                self._report("loss", self._bad_loss or about)
            return
        is_taken = kind == "weight" and not self._has_scaler  # Else perhaps on another loss.
        if self._bad_loss and (is_bad or (is_taken and self._bad_in_a_row)):
            self._report("loss", self._bad_loss)
        elif is_bad:
            self._report("weight", about)
        if not self._bad_in_a_row:
            self._bad_loss = None

    def _report(self, what: str, about: dict[str, Any]) -> None:
        self._is_over, batches = True, about.pop("batches")
        keys = [(data, key) for data, own in batches for key in own][:_KEYS]
        named = [samples.described_key(*each) for each in keys]
        counts = {"batches": len(batches), "optimizers": len({n for n, _ in self._were_finite})}
        link.send("non-finite", {**about, **counts, "what": what, "keys": named})


def _local(tensor: Any) -> Any:
    """This rank's part of a sharded one."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
