"""A density of one entry of a series, given theta and all that is known before it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import cast

import torch
from torch import Tensor, nn

from .._random import Stream
from .._threads import side_by_side
from ..data import Dataset, Layout
from ..nets.entry import EntryNetwork
from ..regression.ridge import colouring_of
from ..training import FitSettings, TensorRows, fit
from .entrywise_inputs import WILDEST, Encoded, StepInputs

_REACH = 6.0  # in sds of the pairs that matter: rows this far off still teach the dependence
_LEAST_ROWS, _MOST_ENTRIES, _MOST_EPOCHS, _VALIDATION = 2000, 2**20, 12, 2**14
_TRAINING = FitSettings(1024, learning_rate=0.015, weight_decay=0.02)
STAGES = 400_000, 600_000, 3_000_000  # entries to train on
_UNFINISHED = 0.3  # nats a series, for each parameter: a last stage that gains more runs on
BLOCK = 2**13  # entries at a time


class EntryDensity(nn.Module):
    """``log p(x | theta) = sum_t log q(x_t | theta, the steps before t, their context)``.

    Each channel has an ``EntryNetwork`` for its ``q``, and every entry of every simulation is a
    training row. ``chosen`` numbers the inputs that each reads.
    """

    middle: Tensor
    whitening: Tensor
    colouring: Tensor
    precision: Tensor
    radius: Tensor

    def __init__(
        self, part: str, layout: Layout, dim: int, chosen: Sequence[Sequence[int]] | None
    ) -> None:
        super().__init__()
        self.dim, self.steps = dim, StepInputs(part, layout)
        self.chosen = [list(one) for one in chosen or self.steps.allowed()]
        self.networks = nn.ModuleList(EntryNetwork(len(one), dim) for one in self.chosen)
        self.register_buffer("middle", torch.zeros(dim))
        self.register_buffer("radius", torch.ones(()))
        for name in ("whitening", "colouring", "precision"):
            self.register_buffer(name, torch.eye(dim))
        self.stage = 0  # how many are done
        self.requires_grad_(False)

    def whitened(self, u: Tensor) -> Tensor:
        return (u - self.middle) @ self.whitening

    @property
    def read(self) -> list[int]:
        """The inputs that any channel reads, which are the columns of ``Encoded.known``."""
        return sorted({number for one in self.chosen for number in one})

    def encode(self, rows: Dataset, jitter: Stream | None = None) -> Encoded:
        inputs = self.steps.inputs
        return self.steps(rows, [inputs[number] for number in self.read], jitter)

    def _channels(self, known: Tensor, w: Tensor) -> Iterator[tuple[EntryNetwork, Tensor]]:
        """Each network and its context, from ``known (..., k)`` and ``w (..., d)``."""
        read, shape = self.read, torch.broadcast_shapes(known.shape[:-1], w.shape[:-1])
        for network, chosen in zip(self.networks, self.chosen, strict=True):
            own = known if chosen == read else known[..., list(map(read.index, chosen))]
            context = torch.cat([one.expand(*shape, -1) for one in (own, w)], -1)
            yield cast(EntryNetwork, network), context.flatten(0, -2)

    def by_step(self, w: Tensor, rows: Encoded) -> Tensor:
        """``(n, r, steps)``, for ``w (n, r, steps or 1, d)``. What was not seen gives 0."""
        targets = rows.target[:, :, None].expand(-1, -1, w.shape[1], -1)
        channels = zip(self._channels(rows.known[:, None], w), targets, strict=True)
        losses = sum(net.batch_loss(z.flatten(), context) for (net, context), z in channels)
        return -cast(Tensor, losses).view(targets.shape[1:]).where(rows.seen[:, None], 0.0)

    def learn(self, data: Dataset, u: Tensor, count: int) -> None:
        """The next of the ``STAGES``, on host pairs of which the first ``count`` matter.

        After each but the last, the inputs go that held-out entries do not miss. Real series have
        structure that their model lacks, and a needless input would respond to it.
        """
        if not self.stage:
            self._fit_scales(data, u, count)
        entries, self.stage = STAGES[self.stage], self.stage + 1
        w, known, targets = self._sampled(data, u, min(entries, _MOST_ENTRIES))
        held = min(len(w) // 10, _VALIDATION)
        for channel, (network, context) in enumerate(self._channels(known, w)):
            rows = targets[:, channel].contiguous(), context
            validation, training = zip(*(one.tensor_split([held]) for one in rows), strict=True)
            epochs = min(max(round(entries / len(w)), 1), _MOST_EPOCHS)
            gain = _trained(network, training, validation, epochs) * self.steps.field.steps
            if self.stage < len(STAGES):
                self.networks[channel], kept = network.pruned(*validation)
                self.chosen[channel] = list(compress(self.chosen[channel], kept))
            elif gain > _UNFINISHED * self.dim:
                _trained(network, training, validation, 4 * epochs)
        self.requires_grad_(False)

    def _fit_scales(self, data: Dataset, u: Tensor, count: int) -> None:
        self.steps.fit(data[: min(count, max(50, 2**17 // data.entries))])
        self.middle, near = u[:count].mean(0), colouring_of(u[:count]).inverse()
        used = u[((u - self.middle) @ near).square().mean(1) < _REACH**2]
        self.colouring = colouring_of(used)
        self.whitening, relative = self.colouring.inverse().contiguous(), self.colouring @ near
        self.precision = relative @ relative.T
        self.radius = self.whitened(used).norm(dim=1).max()

    def _sampled(self, data: Dataset, u: Tensor, count: int) -> list[Tensor]:
        """``w``, the inputs and the targets of about ``count`` random steps within reach."""
        w = self.whitened(u)
        used = (w @ self.precision * w).sum(1) < _REACH**2 * self.dim
        used = used.nonzero()[:, 0][torch.randperm(int(used.sum()))]
        # A few steps of every row teach more than all steps of a few, but each row costs a reading.
        used = used[: max(_LEAST_ROWS, 2 * count // self.steps.field.steps)]
        share = count / (len(used) * self.steps.field.steps)

        def sampled(block: tuple[Tensor, Stream]) -> tuple[Tensor, ...]:
            some, stream = block
            known, target, seen = self.encode(data[some], jitter=stream)
            picks = (seen & (stream.uniform(*seen.shape) < share)).flatten().nonzero()[:, 0]
            known = known.flatten(0, 1).T.index_select(1, picks)
            # A series that explodes still has its first steps.
            tame = (known.abs() < WILDEST).all(0).nonzero()[:, 0]
            known, picks = known.T.contiguous().index_select(0, tame), picks[tame]
            return w[some[picks // seen.shape[1]]], known, target.flatten(1)[:, picks].T

        blocks = [(some, Stream()) for some in used.split(max(1, 4 * BLOCK // data.entries))]
        return [torch.cat(column) for column in zip(*side_by_side(sampled, blocks), strict=True)]


def _trained(
    network: EntryNetwork, training: Sequence[Tensor], validation: Sequence[Tensor], epochs: int
) -> float:
    """Returns the gain, in nats an entry."""
    before = float(network.requires_grad_(False).batch_loss(*validation).mean())
    # Gains are tiny for each entry and add up over a series, so it never stops early.
    settings = replace(_TRAINING, max_num_epochs=epochs, stop_after_epochs=2**20)
    both = TensorRows(*training), TensorRows(*validation)
    fit(network.requires_grad_(), EntryNetwork.batch_loss, *both, settings)
    return before - float(network.requires_grad_(False).batch_loss(*validation).mean())
