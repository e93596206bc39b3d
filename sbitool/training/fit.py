"""The training loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .._messages import Progress
from .._options import Json
from .._random import draw_seed, seeded
from .._threads import all_threads, one_thread
from ..nets.network import Network
from .optimizer import AVERAGE, WEIGHTS, Optimizer, step_rates
from .rows import Rows
from .settings import FitSettings, Plan
from .steps import Loss, steps_for

Callback = Callable[[int, Json], object]


@dataclass
class FitState:
    """All that a later ``fit`` needs to go on exactly as this one would have.

    ``outcome`` is ``"converged"``, ``"limit"`` or ``"diverged"``, and ``None`` before the end.
    """

    seed: int = field(default_factory=draw_seed)
    optimizer: Tensor | None = None
    best: dict[str, Tensor] = field(default_factory=dict)
    best_loss: float = math.inf
    best_epoch: int = 0
    start_loss: float = math.inf
    milestone_loss: float = math.inf
    milestone_epoch: int = 0
    stalled_at: int | None = None
    steps: int = 0
    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    outcome: str | None = None

    @property
    def epoch(self) -> int:
        return len(self.validation_loss)

    @property
    def gap(self) -> float:
        """How far the last epoch's validation loss lay above its training loss."""
        return self.validation_loss[-1] - self.training_loss[-1] if self.epoch else math.inf

    @property
    def summary(self) -> Json:
        return {
            "training_loss": list(self.training_loss),
            "validation_loss": list(self.validation_loss),
            "best_validation_loss": self.best_loss,
            "epochs_trained": self.epoch,
        }

    def reopen(self) -> None:
        """Let a finished fit go on, and judge it afresh: the rows may have changed."""
        self.best, self.best_loss, self.milestone_loss = {}, math.inf, math.inf
        self.best_epoch = self.milestone_epoch = self.epoch
        if self.outcome == "diverged":
            self.optimizer, self.steps = None, 0
        self.stalled_at = self.outcome = None


def fit(
    model: nn.Module,
    loss: Loss,
    training: Rows,
    validation: Rows,
    settings: FitSettings | None = None,
    *,
    state: FitState | None = None,
    callbacks: Sequence[Callback] = (),
    show_progress: bool = False,
) -> FitState:
    """Minimise ``loss(model, *batch)``, which is per row: ``(n,)`` or ``(members, n)``.

    However this ends, Ctrl-C included, ``model`` is left with its best weights on
    ``validation``. ``state`` is updated in place after each epoch, before the callbacks run.
    """
    state = state or FitState()
    run = _Run(model, loss, Plan(settings or FitSettings(), len(training)), state)
    try:
        if not state.best:
            run.keep_start(validation)
        with Progress("Training, epoch", show=show_progress) as progress, _threads_for(model):
            progress.done = state.epoch
            while state.outcome is None and state.epoch < run.plan.max_epochs:
                run.record(run.train_epoch(training), run.validate(validation))
                progress.expected = run.plan.expected_epochs(
                    state.milestone_epoch, state.stalled_at
                )
                progress.advance(note=f"(validation loss {state.validation_loss[-1]:.3f})")
                for callback in callbacks:
                    callback(state.epoch, state.summary)
        state.outcome = state.outcome or "limit"
    finally:
        model.load_state_dict(state.best or model.state_dict())
        model.eval()
    return state


def _threads_for(model: nn.Module) -> AbstractContextManager[None]:
    """Our own networks share out their work themselves. Torch's layers need torch's threads."""
    learning = (one for one in model.modules() if list(one.parameters(recurse=False)))
    return one_thread() if all(isinstance(one, Network) for one in learning) else all_threads()


class _Run:
    """One call of ``fit``. The host reads the loss once per epoch, and nothing per step."""

    def __init__(self, model: nn.Module, loss: Loss, plan: Plan, state: FitState) -> None:
        self.model, self.loss, self.plan, self.state = model, loss, plan, state
        self.optimizer = Optimizer(model, plan.clip, state.optimizer)
        state.optimizer = self.optimizer.state
        self.device = state.optimizer.device
        self.steps = steps_for(model, loss, self.optimizer)

    def train_epoch(self, rows: Rows) -> float:
        plan, state = self.plan, self.state
        schedule, decay = [], plan.weight_decay(state.gap)
        for i in range(plan.steps):
            step = state.steps + i + 1
            rate = plan.rate(step, state.epoch + i / plan.steps, state.stalled_at)
            schedule.append(step_rates(step, rate, decay))
        rates = torch.tensor(schedule, dtype=torch.float32).to(self.device).unbind()
        self.optimizer.put(WEIGHTS)
        self.model.train()
        done = 0
        with torch.enable_grad(), seeded(state.seed + state.epoch + 1, self.device):
            for batch in rows.batches(plan.batch_size, shuffle=True):
                self.steps.take(rates[min(done, plan.steps - 1)], *batch)
                done += 1
        state.steps += done
        self.optimizer.put(AVERAGE)
        return self.steps.tally() / done

    def validate(self, rows: Rows) -> float:
        self.model.eval()
        # The same seed each time, so that a random loss compares epochs on the same draws.
        with torch.no_grad(), seeded(self.state.seed, self.device):
            batches = rows.batches(self.plan.validation_batch_size, shuffle=False)
            losses = [self.loss(self.model, *batch) for batch in batches]
        return torch.cat(losses, -1).mean().item()

    def keep_start(self, validation: Rows) -> None:
        self.state.start_loss = self.validate(validation)
        self._keep(self.state.start_loss)

    def _keep(self, loss: float) -> None:
        weights = {name: value.clone() for name, value in self.model.state_dict().items()}
        self.state.best, self.state.best_loss = weights, loss
        self.state.best_epoch = self.state.epoch

    def record(self, training_loss: float, validation_loss: float) -> None:
        """Note an epoch's losses, and decide whether to decay or stop."""
        plan, state = self.plan, self.state
        state.training_loss.append(training_loss)
        state.validation_loss.append(validation_loss)
        ceiling = state.start_loss + 10 + abs(state.start_loss)
        if not math.isfinite(training_loss + validation_loss):
            state.outcome = "diverged"
            return
        # The start is only a fallback: any first epoch that is not clearly worse replaces it.
        margin = 0.02 if state.best_epoch == 0 else 0.0
        if not validation_loss >= state.best_loss + margin:
            self._keep(validation_loss)
        if validation_loss < state.milestone_loss - plan.least_gain:
            state.milestone_loss, state.milestone_epoch = validation_loss, state.epoch
        stale = state.epoch - state.milestone_epoch
        if state.stalled_at is None and stale >= plan.patience:
            state.stalled_at = state.epoch
        if plan.stop_after:
            ended = state.epoch - state.best_epoch >= plan.stop_after
        elif state.stalled_at is None:
            ended = self._only_memorises(state.start_loss)
        else:
            decayed = state.epoch >= state.stalled_at + plan.decay_epochs(state.stalled_at)
            ended = decayed or stale >= 3 * plan.patience or self._only_memorises(state.best_loss)
        if ended or state.epoch >= plan.max_epochs:
            wrecked = min(state.training_loss[-2:]) > ceiling
            state.outcome = "diverged" if wrecked else "converged" if ended else "limit"

    def _only_memorises(self, bar: float) -> bool:
        """Whether validation has for some time been well above ``bar``, while training gains."""
        plan, state = self.plan, self.state
        span = max(plan.patience // 4, 2)
        # A flow that is finding sharp structure first gets worse, within its warm-up.
        early = state.steps < 2 * plan.STEPS_OF_WARM_UP
        if early or not plan.in_nats or state.epoch - state.best_epoch <= span:
            return False
        worse = min(state.validation_loss[-span:]) - bar
        better = max(state.training_loss[state.best_epoch :]) - state.training_loss[-1]
        return min(worse, better) > plan.OVERFIT_GAP
