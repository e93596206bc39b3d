"""A density of one number, given a few others."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from .bijections import COMPONENTS
from .losses import DensityTerms, density_loss
from .network import Network
from .program import Op, Program

_WIDTH = 48  # part of the posterior file's format
_LEAST_GAIN = 5e-4  # nats a row
_GROUP = 8  # values that first try to go together


class EntryNetwork(Network):
    """A mixture of normals (Bishop 1994), given a context of ``known`` values and ``dim`` more.

    Their common mean is a regression on the context, with slopes from the same network, so that a
    linear dependence costs it nothing.
    """

    def __init__(self, known: int, dim: int) -> None:
        self.known, self.dim, program = known, dim, Program(known + dim, 1)
        context = program.context
        # The parameters get a layer of their own, so that a long past does not drown them.
        first = program.linear("known", context.part(0, known), _WIDTH)
        first = program.linear("theta", context.part(known, known + dim), _WIDTH, skip=first)
        hidden = program.silu(program.linear("hidden", program.silu(first), _WIDTH, gain=1.7))
        mixture = program.linear("mixture", hidden, 3 * COMPONENTS, gain=0.3)
        raw = program.join(mixture, program.linear("slopes", hidden, known + dim, gain=0.1))
        program.add(Op.MIXTURE, program.join(program.z, context), raw, size=1)
        super().__init__(program)

    def log_prob(self, z: Tensor, context: Tensor) -> Tensor:
        """``(1, m, r)`` for ``z (m, r, 1)`` and ``context (m, known + dim)``, up to a constant."""
        return self.run(context, z[None]).squeeze(-1)

    @density_loss
    def batch_loss(self, target: Tensor, context: Tensor) -> DensityTerms:
        return DensityTerms(self, target[:, None, None], context, target.new_zeros(len(target), 1))

    @torch.no_grad()
    def pruned(self, target: Tensor, context: Tensor) -> tuple[EntryNetwork, Tensor]:
        """A network without the known values that these rows do not miss, and a mask of the rest.

        This is backward elimination. A value is first replaced by its regression on the others.
        """
        known, kept = context[:, : self.known].double(), torch.ones(self.known, dtype=torch.bool)
        gram = known.T @ known + 1e-6 * len(known) * torch.eye(self.known)
        network, best = self, self.batch_loss(target, context).mean()

        def removes(gone: Tensor) -> bool:
            nonlocal network, best
            rest, fewer = kept.index_fill(0, gone, False), copy.deepcopy(network)
            shares = torch.linalg.solve(gram[rest][:, rest], gram[rest][:, gone]).float()
            for table in fewer._by_known():
                table[rest] += shares @ table[gone]
                table[gone] = 0.0
            if (loss := fewer.batch_loss(target, context).mean()) < best + _LEAST_GAIN:
                network, best, kept[gone] = fewer, loss, False
            return not kept[gone].any()

        groups = list(torch.arange(self.known).split(_GROUP))
        while groups:
            if not removes(group := groups.pop()) and len(group) > 1:
                groups += group.tensor_split(2)
        # Two values that are alike may cancel.
        likeness = (gram.square() / gram.diagonal()).fill_diagonal_(-1)
        for number in kept.nonzero()[:, 0].tolist():
            if kept[number] and kept.sum() > 1:
                removes(torch.tensor([number, int(likeness[number].where(kept, -1.0).argmax())]))
        return network._narrowed(kept), kept

    def _by_known(self) -> tuple[Tensor, Tensor]:
        """Views of the weights, with a row for each known value."""
        layers = self.programs[0].matrices(self.weights[0])
        return layers["known"].T[:-1], layers["slopes"][: self.known]

    def _narrowed(self, kept: Tensor) -> EntryNetwork:
        layers = self.programs[0].matrices(self.weights[0])
        layers["known"] = layers["known"][:, torch.cat([kept, kept.new_ones(1)])]
        layers["slopes"] = layers["slopes"][torch.cat([kept, kept.new_ones(self.dim)])]
        narrow = EntryNetwork(int(kept.sum()), self.dim)
        narrow.weights.copy_(torch.cat([one.flatten() for one in layers.values()]))
        return narrow
