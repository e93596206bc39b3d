"""A density of x given theta."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._random import Stream
from .._torch_settings import own_settings
from ..adjustments.linear_start import LinearStart
from ..data import Dataset, Layout
from ..data.atoms import recurring
from ..nets.losses import DensityTerms, density_loss, softened
from ..training.rows import Batch
from .base import Estimator
from .densities import Density, build_density, mixed, with_sizes
from .encoder import Encoder
from .factor import register
from .inputs import ParameterFeatures
from .mixed import MixedDensity
from .spec import EstimatorSpec

_MOST_ENTRIES = 512


class Cells(nn.Module):
    """Dequantisation: the cell about each value of x, over which training spreads it.

    A density would grow without limit on counts, flags, constants and other repeated values.
    Their likelihood is the mass in a cell: ``step`` wide in x, and at least ``least`` once scaled.
    """

    step: Tensor
    least: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("step", torch.zeros(size))
        self.register_buffer("least", torch.zeros(size))

    def fit(self, x: Tensor) -> None:
        """``x`` has NaN for its atoms."""
        x = x.flatten(1).double()
        odd = recurring(x, 3) | x.isnan().any(0) | (x == x.round()).all(0)
        for index, column in zip(odd.nonzero()[:, 0], x[:, odd].T, strict=True):
            values, counts = column[~column.isnan()].unique(return_counts=True)
            if len(values) <= 1:
                self.least[index] = 1.0
            elif (values == values.round()).all():
                self.step[index] = values.diff().min() if len(values) < len(x) / 2 else 1.0
            elif counts.max() > max(2, len(x) / 50):
                self.step[index], self.least[index] = values.diff().min(), 0.05


@register
@own_settings
class LikelihoodEstimator(Estimator):
    """Neural likelihood estimation (Papamakarios et al. 2019): minimise ``-log q(x | theta, c)``.

    A linear fit on theta and the context ``c`` standardises the scaled x, and a density does the
    rest. The context is only ever an input. An atom is a flag among the entries, so its code
    does not matter.
    """

    kind = "nle"
    prior_power = 0
    takes_proposals = True
    marks_atoms = True
    cell_points = 8
    owners: Tensor
    # Many trials multiply any wiggle in the likelihood, so it is kept smoother than a posterior.
    training_defaults = {"weight_decay": 0.4}

    @classmethod
    def check(cls, spec: EstimatorSpec) -> None:
        if spec.allow_missing:
            raise _unsupported("allow_missing")
        if spec.embedding("x", "") not in (None, "none"):
            raise _unsupported("an embedding_net")

    def complete(self, spec: EstimatorSpec, layout: Layout) -> EstimatorSpec:
        if any(spec.embedding("x", name) not in (None, "none") for name in layout.x):
            raise _unsupported("an embedding_net")
        if (entries := sum(math.prod(field.shape) for field in layout.x.values())) > _MOST_ENTRIES:
            raise ValueError(
                f"x has {entries} entries; NLE models them all, and supports at most "
                f"{_MOST_ENTRIES}. Summarise x, or use NRE or SNPE, which take an embedding_net."
            )
        chosen = spec.embedding_net if isinstance(spec.embedding_net, dict) else {}
        plain = {name or "x": "none" for name in layout.x}
        return with_sizes(replace(spec, embedding_net={**chosen, **plain}))

    def build(self) -> None:
        self.modelled, self.known = self.reader.of("x"), self.reader.of("context")
        self.size = self.modelled.size
        self.features = ParameterFeatures(self.bijection, self.reads_angles)
        self.cells, inputs = Cells(self.size), self.features.size
        self.start = LinearStart(self.size, inputs + self.known.plain)
        owners = torch.block_diag(*map(_owners, self.modelled.encoders))
        self.register_buffer("owners", owners, persistent=False)
        self._has_atoms = bool(owners.any())
        self.density = self.build_density(inputs + self.known.size)

    def build_density(self, context: int) -> Density | MixedDensity:
        if self.spec.model == "mixed" and (hidden := self.spec.hidden_features):
            return MixedDensity(self.size, context, hidden, self.spec.ensemble, self.owners)
        return build_density(self.spec, self.size, context)

    def fit_start(self, u: Tensor, data: Dataset) -> None:
        if self.spec.z_score_theta != "none":
            self.features.fit(u, self.bijection)
        parts = [one.without_atoms(data.x[one.name]).double() for one in self.modelled.encoders]
        self.cells.fit(self._side_by_side(parts))  # a flag is a constant, and gets a width of 1
        inputs = self.features(u, self.bijection), self.known.plain_features(data, self.device)
        cells = middles, widths = self._cells(data)
        self.start.fit(middles + _spread(widths), torch.cat(inputs, 1))
        if isinstance(self.density, MixedDensity):
            self.density.fit(*cells, self.start.colouring.norm(dim=0))

    def _cells(self, data: Dataset) -> tuple[Tensor, Tensor]:
        """The middles and the widths of the scaled rows' cells."""
        middles = self.modelled.plain_features(data, self.device)
        widths = self.cells.least.expand_as(middles)
        if self.cells.step.any():
            low, high = (self._edges(data, side) for side in (-0.5, 0.5))
            own = self._are_own(middles)
            middles = torch.where(own, (low + high) / 2, middles)
            widths = torch.where(own, widths.maximum(high - low), widths)
        if self._has_atoms:
            # A flow needs something in an atom's place, and gets noise. A mixture skips it.
            gridded = (self.cells.step + self.cells.least > 0).float()
            filler = gridded if isinstance(self.density, MixedDensity) else 1.0
            widths = torch.where(middles @ self.owners > 0, filler, widths)
        return middles, widths

    def _are_own(self, scaled: Tensor) -> Tensor:
        """Which entries are neither a flag nor at an atom."""
        return (scaled.detach() @ self.owners == 0) & ~self.owners.any(1)

    def _side_by_side(self, parts: list[Tensor]) -> Tensor:
        """The entries of each part of x, with zeros for its flags."""
        pairs = zip(self.modelled.encoders, parts, strict=True)
        return torch.cat([functional.pad(x.flatten(1), (0, len(one.atoms))) for one, x in pairs], 1)

    def _edges(self, data: Dataset, side: float) -> Tensor:
        encoders = self.modelled.encoders
        steps, parts = self.cells.step.cpu().split([one.size for one in encoders]), []
        for one, step in zip(encoders, steps, strict=True):
            rows = data.x[one.name].cpu().double()
            parts.append(one.scale(rows + side * step[: rows[0].numel()].view(rows.shape[1:])))
        return self._side_by_side(parts)

    def prepare(self, data: Dataset) -> Batch:
        features = self.features(self.bijection.unbounded(data.theta), self.bijection)
        plain, *learned = self.known.prepare(data, self.device)
        (middles, widths), inputs = self._cells(data), torch.cat([features, plain], 1)
        if isinstance(self.density, MixedDensity):
            return self.density.places(middles, widths), inputs, *learned
        z = self.start(middles, self.start.centre(inputs))
        has_cells = self._has_atoms or (self.cells.step + self.cells.least).any()
        return torch.cat([z, widths], 1) if has_cells else z, inputs, *learned

    @density_loss
    def batch_loss(self, *batch: Tensor) -> DensityTerms | Tensor:
        cells, *inputs = batch
        context = self.known.embed(*inputs)
        if isinstance(self.density, MixedDensity):
            centre = self.start.centre(inputs[0])
            return softened(-self.density.log_prob(cells, context, centre), self.size)
        z, widths = cells.tensor_split([self.size], 1)
        if widths.shape[1]:
            z = torch.addmm(z, _spread(widths), self.start.whitening)
        return DensityTerms(self.density, z[:, None], context, self.start.log_det.expand(len(z), 1))

    def encode(self, observed: Dataset) -> Tensor:
        """``(m, k, size + c)``: points that fill each observation's cell, beside its context."""
        middles, widths = self._cells(observed)
        points = middles[:, None]
        if isinstance(self.density, MixedDensity):
            points = self.density.places(middles, widths)[:, None]
        elif self.cells.step.any() or self._has_atoms:
            order = torch.rand(
                self.cell_points, self.size, generator=torch.Generator().manual_seed(0)
            )
            places = ((order.argsort(0) + 0.5) / self.cell_points - 0.5).to(middles.device)
            points = points + places * widths[:, None]
        known = self.known.embed(*self.known.prepare(observed, self.device))
        return torch.cat([points, known[:, None].expand(-1, points.shape[1], -1)], 2)

    def log_density(self, u: Tensor, encoded: Tensor) -> Tensor:
        points, known = encoded.tensor_split([encoded.shape[2] - self.known.size], 2)
        features = self.features(u, self.bijection).expand(len(encoded), -1, -1)
        inputs = torch.cat([features, known[:, :1].expand(-1, u.shape[1], -1)], 2).flatten(0, 1)
        centre, shape = self.start.centre(inputs), features.shape[:2]
        if isinstance(self.density, MixedDensity):
            places = points.expand(*shape, -1).flatten(0, 1)
            return mixed(self.density.log_prob(places, inputs, centre)).view(shape)
        z = self.start(points[:, None], centre.view(*shape, 1, self.size)).flatten(0, 1)
        values = mixed(self.density.log_prob(z, inputs))
        return mixed(values.T).view(shape) + self.start.log_det

    def log_unit(self, observed: Dataset) -> Tensor:
        """``(m,)``: what makes ``log_density`` a mass of counts, and a density in x's units."""
        with torch.enable_grad():
            x = {
                name: part.detach().cpu().double().requires_grad_()
                for name, part in observed.x.items()
            }
            scaled = self.modelled.plain_features(replace(observed, x=x), self.device)
            slopes = torch.autograd.grad(scaled.sum(), list(x.values()))
        slope = self._side_by_side(list(slopes)).float().to(self.device)
        middles, widths = (one.detach() for one in self._cells(observed))
        whole = (widths > 0) & (self.cells.least == 0)
        units = torch.where(whole, widths, slope)
        if isinstance(self.density, MixedDensity):
            units = units / widths.where(widths > 0, 1.0)
        return units.where(self._are_own(middles), 1.0).log().sum(1)

    @torch.no_grad()
    def simulate(self, u: Tensor, known: Dataset, stream: Stream) -> Dataset:
        """``known`` with a new x in each row, drawn at that row of ``u (m, d)`` and its context."""
        context = self.known.embed(*self.known.prepare(known, self.device))
        inputs = torch.cat([self.features(u, self.bijection), context], 1)
        centre, rows = self.start.centre(inputs), torch.arange(len(u), device=self.device)
        member = (stream.uniform(len(u), device=self.device) * self.spec.ensemble).long()
        if not isinstance(self.density, MixedDensity):
            z = self.density.sample(1, inputs, stream)[member, rows, 0]
            return self._restored(self.start.inverse(z, centre), known)
        scaled = torch.zeros_like(centre)
        for place, entry in enumerate(self.density.order.tolist()):
            each = self.density.draw(place, scaled, inputs, centre, stream)
            scaled[:, entry] = each[member, rows]
            # Later entries were learned given the middle of this one's cell.
            scaled = self._cells(drawn := self._restored(scaled, known))[0]
        return drawn

    def _restored(self, scaled: Tensor, like: Dataset) -> Dataset:
        """Scaled rows in x's own units, with each entry in a cell on its grid and in its range."""
        parts, sizes = {}, [one.size for one in self.modelled.encoders]
        table = torch.cat([self.cells.step[None], self.cells.least[None], scaled]).cpu().double()
        for one, columns in zip(self.modelled.encoders, table.split(sizes, 1), strict=True):
            entries, flags = columns.tensor_split([one.size - len(one.atoms)], 1)
            step, least, x = entries.unflatten(1, one.field.shape).tensor_split([1, 2])
            origin = one.scaler.inverse(0 * step)  # a median, and so a value that was seen
            x = one.scaler.inverse(x, within=step + least > 0) if one.scaled else x
            x = torch.where(step > 0, origin + ((x - origin) / step).round() * step, x)
            x = torch.where((step > 0) & (least == 0), x.round(), x).flatten(1)
            for (entry, value), flag in zip(one.atoms, flags[2:].T, strict=True):
                x[flag > 0.5, entry] = value
            parts[one.name] = x.unflatten(1, one.field.shape)
        return replace(like, x=parts)


def _owners(encoder: Encoder) -> Tensor:
    """``(size, size)``, with a 1 from the flag of each atom to its entry."""
    owners = torch.zeros(encoder.size, encoder.size)
    for flag, (entry, _) in enumerate(encoder.atoms, encoder.size - len(encoder.atoms)):
        owners[flag, entry] = 1
    return owners


def _unsupported(asked: str) -> ValueError:
    return ValueError(
        f"NLE models every entry of x itself, so it does not support {asked}. "
        "Use NRE, which also takes trials=, or SNPE or FMPE."
    )


def _spread(widths: Tensor) -> Tensor:
    return torch.rand_like(widths).sub_(0.5).mul_(widths)
