"""What every method's estimator has."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from .._messages import check_choice
from .._options import Json
from .._random import Stream
from .._rule import Choice
from .._tensors import Array, as_theta
from .._threads import one_thread
from .._torch_settings import own_settings
from ..data import Dataset, Layout, groups_of
from ..data.atoms import Atom, find_atoms
from ..files.tensor_file import checksum
from ..formats.compression import upgraded
from ..priors import BasePrior, Bijection, EmpiricalPrior, as_prior, build_bijection
from ..priors.grid import Grid
from ..summaries import Focus, Summary
from ..summaries.compression import Compression, Form
from ..summaries.entrants import Entrant, candidates, is_long
from ..summaries.race import choose
from ..training.rows import Batch
from .encoder import Encoder
from .factor import FACTORS, Bound, Factor
from .outliers import EntryModel
from .reach import Objection, Reach
from .reader import Reader
from .readings import reach_of_scalers, readings_of
from .spec import EstimatorSpec, build_spec

HandedBack = Mapping[str, Any]  # the keywords of ``load`` that hold the user's code
_EXAMPLES = 512
_MOST_MARKED = 512  # entries
_FORM, _ATOMS, _ANGLES = "compression.form", ".atom_table.bits", "features.angles"


def scaling_rows(entries: int) -> int:
    """How many rows of that many entries are enough to fit the scaling."""
    return min(20_000, max(50, 2**23 // entries))


class Objective(NamedTuple):
    """A loss for ``fit``, and what turns raw rows into its arguments."""

    prepare: Callable[[Dataset], Batch]
    loss: Callable[..., Tensor]


class Failures(NamedTuple):
    """What failed simulations have taught, on the host.

    The posterior is multiplied by the ``factors``. An atomic loss needs the ``chance`` of working.
    """

    factors: tuple[Factor, ...] = ()
    chance: Factor | None = None


@own_settings
class Estimator(Factor):
    """A method: a network with its scaling and its loss. Its ``state_dict`` is self-contained.

    Parameters reach the network as unbounded ``u``, through ``bijection``, and data through
    ``reader``. A subclass has ``build``, ``batch_loss`` and ``log_density``; one that models the
    posterior also has ``draw``.

    Attributes:
        prior_power: How often the prior is in ``log_density``: 1 for a posterior, and 0 for a
            likelihood.
        is_method: Whether ``method=`` may name it. If not, only ``infer`` itself fits it.
        takes_proposals: Whether its loss is right for pairs that did not come from the prior.
        compresses: Whether it may read a long part of x through summary statistics.
        marks_atoms: Whether it reads a value of x that recurs exactly as a flag, and no number.
        reads_angles: Whether a periodic parameter that is an input comes as its cosine and sine.
            It does, unless the weights were trained without.
        training_defaults: Its own ``FitSettings``, for what the user leaves open.
        dim: The number of parameters.
        choices: The summaries and adjustments that were tried for it.
        tried: The dear summaries as their trials left them, on the host. They are not saved.
        reach: The range of the rows that it learned from, unless it was given only weights.
    """

    prior_power: ClassVar[int] = 1
    is_method: ClassVar[bool] = True
    takes_proposals: ClassVar[bool] = False
    compresses: ClassVar[bool] = False
    marks_atoms: ClassVar[bool] = False
    training_defaults: ClassVar[dict[str, Any]] = {}
    reads_angles = True
    examples: Tensor

    def __init__(
        self,
        spec: EstimatorSpec,
        bijection: Bijection,
        layout: Layout,
        names: list[str] | None,
        compression: Compression | None = None,
    ) -> None:
        super().__init__()
        self.check(spec)
        self._asked = spec
        self.dim, self.names, self.bijection = bijection.dim, names, bijection
        spec = self.complete(spec, layout)
        self.reader, self.compression = Reader.build(spec, layout, compression), compression
        for number, encoder in enumerate(self.reader.encoders):
            self.add_module(f"encoder_{number}" if number else "encoder", encoder)
        self.spec = replace(spec, embedding_net=self.reader.choices)
        self.register_buffer("examples", torch.zeros(_EXAMPLES, self.dim))
        self.entries = EntryModel(layout, self.dim) if spec.robust else None
        self.grid: Grid | None = None  # of the training pairs, and so not saved
        self.failures = Failures()  # likewise; a posterior has its own copies
        self.forecasts: tuple[torch.nn.Module, ...] = ()  # likewise; one if the spec predicts
        self.reach: Reach | None = None
        self.choices: list[Choice] = []
        self.tried: tuple[Summary, ...] = ()
        self.build()

    @classmethod
    def check(cls, spec: EstimatorSpec) -> None:
        """Refuse what this method cannot have, before there are any data."""

    def complete(self, spec: EstimatorSpec, layout: Layout) -> EstimatorSpec:
        """``spec`` with what the user left open filled in."""
        return spec

    def build(self) -> None:
        """Add the layers, for ``dim`` parameters and ``reader.size`` features."""
        raise NotImplementedError

    @classmethod
    @one_thread()
    def from_data(
        cls,
        spec: EstimatorSpec,
        data: Dataset,
        prior: BasePrior | None,
        names: list[str] | None,
        focus: Focus | None = None,
        compress: bool = True,
    ) -> Self:
        """An untrained estimator on the CPU, with its scaling fitted to usable host rows."""
        space = as_prior(EmpiricalPrior(data.theta) if prior is None else prior, "cpu").bijection()
        scaling, chosen = data[: scaling_rows(data.entries)], None
        entrants: list[Entrant] = []
        # A row that is left out of a fit says nothing while its twin stays in.
        data = data[groups_of(data.theta) == torch.arange(len(data))]
        if compress and cls.compresses:
            with torch.no_grad():
                chosen, entrants = _summaries(spec, data, space, focus)
        short = (name for name, rows in scaling.x.items() if rows[0].numel() <= _MOST_MARKED)
        atoms = {name: find_atoms(scaling.x[name]) for name in short if cls.marks_atoms}
        estimator = cls(spec, space, _with_atoms(data.layout, atoms), names, chosen)
        estimator.choices = [one.choice for one in entrants]
        estimator.tried = tuple(one.summary for one in entrants if one.summary.dear)
        estimator.grid = grid if (grid := Grid(data.theta, space)).levels else None
        data = data if chosen else data[: len(scaling)]
        with torch.no_grad():
            estimator.reader.fit(scaling)
            if estimator.entries is not None:
                estimator.entries.fit(scaling)
            u = estimator.unbounded(data.theta)[0]
            estimator.examples = u[torch.arange(_EXAMPLES) % len(u)]
            estimator.fit_start(u, data)
            if focus is None:  # in rounds it fits well near the observation, whatever else it does
                estimator.review_start(u, data)
            estimator.fit_reach(data[: len(scaling)])
        return estimator.eval()

    @classmethod
    @own_settings
    def from_pairs(
        cls, spec: EstimatorSpec, theta: Array, x: Array, context: Array, prior: object
    ) -> Self:
        """As ``from_data``, for the user's arrays."""
        prior = as_prior(EmpiricalPrior(theta) if prior is None else prior, "cpu")
        names = prior.names if prior.named else None
        data = Dataset.read(as_theta(theta, prior.dim, names).detach(), x, context, spec)
        chosen = data.usable().nonzero()[: scaling_rows(data.entries), 0]
        return cls.from_data(spec, data[chosen].cpu(), prior, names)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **options: Any) -> Any:
        """Take these weights, and the summaries, atoms and angles that they were trained on."""
        state_dict = upgraded(state_dict, self.reader.layout, self.dim)
        own, theirs = self.state_dict(), _form_in(state_dict)
        tables = {
            one.name: state_dict[name + _ATOMS].cpu().view(torch.float64).tolist()
            for name, one in self.named_children()
            if isinstance(one, Encoder) and name + _ATOMS in state_dict
        }
        atoms = {name: tuple((int(at), value) for at, value in one) for name, one in tables.items()}
        marked = {
            one.name: tuple(map(tuple, one.atoms)) for one in self.reader.encoders if one.atoms
        }
        if (
            theirs != _form_in(own)
            or atoms != marked
            or (_ANGLES in state_dict) != (_ANGLES in own)
        ):
            self.reads_angles = _ANGLES in state_dict
            device, layout = self.device, _with_atoms(self.reader.layout, atoms)
            compression = theirs and Compression.build(
                theirs, layout, self.dim, self.spec.summaries
            )
            Estimator.__init__(self, self._asked, self.bijection, layout, self.names, compression)
            self.to(device).eval()
        if _scaling_in(state_dict) != _scaling_in(own):
            self.reach = None
        return super().load_state_dict(state_dict, *args, **options)

    @property
    def recipe(self) -> EstimatorSpec:
        """The spec from which to train another like this, choosing its summaries anew."""
        choices = self.spec.embedding_net
        compressed = self.compression.parts if self.compression else []
        if isinstance(choices, dict):
            open_ = {name or "x": None for name in compressed}
            return replace(self.spec, embedding_net=choices | open_)
        return replace(self.spec, embedding_net=None) if compressed else self.spec

    @property
    def device(self) -> torch.device:
        return self.examples.device

    @property
    def cost(self) -> float:
        return 1.0

    def unbounded(self, theta: Tensor, stream: Stream | None = None) -> tuple[Tensor, Tensor]:
        """Training parameters as ``u`` and ``log|du/dtheta|``; discrete ones are dequantised."""
        theta = self.grid.spread(theta, stream or Stream()) if self.grid else theta
        if not any(self.bijection.discrete):
            return self.bijection.unconstrain(theta)
        jitter = (stream or Stream()).uniform(*theta.shape, device=self.device)
        return self.bijection.unconstrain(theta, jitter)

    def fit_reach(self, data: Dataset) -> None:
        """Answer for observations like these usable rows, and for no others."""
        self.reach = Reach.fitted(readings_of(self.reader, data))

    def objections(self, observed: Dataset) -> Iterator[Objection]:
        self.reach = self.reach or reach_of_scalers(self.reader)
        return self.reach.objections(readings_of(self.reader, observed))

    def fit_start(self, u: Tensor, data: Dataset) -> None:
        """Fit whatever has a closed form, from training rows on the host."""

    def review_start(self, u: Tensor, data: Dataset) -> None:
        """Undo ``fit_start`` if it would hinder a network that has to serve every x."""

    def prepare(self, data: Dataset) -> Batch:
        """Raw rows, on any device, as the arguments of ``batch_loss``. Nothing here is learned.

        By default they are ``u``, and then the arguments of ``reader.embed``.
        """
        return self.unbounded(data.theta)[0], *self.reader.prepare(data, self.device)

    def batch_loss(self, *batch: Tensor) -> Tensor:
        """The training loss of each row, ``(n,)`` or ``(members, n)``."""
        raise NotImplementedError

    def objective(self, origins: Tensor, prior: BasePrior | None, atoms: int | None) -> Objective:
        """What to minimise on pairs of these ``origins``."""
        return Objective(self.prepare, type(self).batch_loss)

    def summarise(self, observed: Dataset) -> Tensor:
        """The summaries that the network reads, ``(m, k)``."""
        return self.reader.embed(*self.reader.prepare(observed, self.device))

    def encode(self, observed: Dataset) -> Tensor:
        """All that ``log_density`` and ``draw`` need of the observations, with a row for each."""
        return self.summarise(observed)

    def log_density(self, u: Tensor, encoded: Tensor) -> Tensor:
        """``(m, r)`` for ``u (m or 1, r, d)``: the density of ``u``, or the likelihood at it."""
        raise NotImplementedError

    def draw(self, count: int, encoded: Tensor, stream: Stream) -> Tensor:
        """``(m, count, d)`` draws of ``u``, where the estimator models the posterior."""
        raise NotImplementedError

    def given(self, observed: Dataset) -> Bound:
        blocks = observed.split(max(1, 2**22 // observed.entries))
        encoded = torch.cat([self.encode(block) for block in blocks])
        return Bound(
            lambda u: self.log_density(u, encoded),
            partial(self._propose, encoded) if self.prior_power else None,
        )

    def _propose(self, encoded: Tensor, count: int, stream: Stream) -> tuple[Tensor, None]:
        return self.draw(count, encoded.detach(), stream), None

    def describe(self) -> Json:
        return {
            "kind": self.kind,
            "spec": self.spec.describe(),
            "bijection": self.bijection.describe(),
            "layout": self.reader.layout.describe(),
            "names": self.names,
        }


def _summaries(
    spec: EstimatorSpec, data: Dataset, space: Bijection, focus: Focus | None
) -> tuple[Compression | None, list[Entrant]]:
    """Of the user's own, and of each long part of x that they left to us."""
    # Gaps can be allowed for only where it is known which they will be.
    gaps = any(field.missing and (field.ragged or not focus) for field in data.layout.x.values())
    if gaps or spec.robust or {spec.z_score_x, spec.z_score_theta} - {"auto", "independent"}:
        reason = "No summary is read with robust, with unknown gaps, or with another z_score."
        own = candidates(data.layout, space.dim, [], spec.summaries)
        return None, [Entrant(one, reason) for one in own]
    fields = data.layout.x.items()
    parts = [name for name, one in fields if is_long(one) and spec.embedding("x", name) is None]
    return choose(data, space, parts, spec.summaries, focus)


def _form_in(state: Mapping[str, Tensor]) -> Form | None:
    return json.loads(bytes(state[_FORM].tolist())) if _FORM in state else None


def _scaling_in(state: Mapping[str, Tensor]) -> str:
    return checksum({key: value for key, value in state.items() if key.endswith("scaler.low")})


def _with_atoms(layout: Layout, atoms: Mapping[str, Sequence[Atom]]) -> Layout:
    x = {name: replace(field, atoms=atoms.get(name, ())) for name, field in layout.x.items()}
    return Layout(x, layout.context)


def method_named(name: object, trainable: bool = True) -> type[Estimator]:
    """A registered estimator; by default only one that a user may ask to train."""
    kinds = {kind: one for kind, one in FACTORS.items() if issubclass(one, Estimator)}
    methods = (kind for kind, one in kinds.items() if one.is_method or not trainable)
    return kinds[check_choice("method", name, methods)]


def build_estimator(description: Json, state: Mapping[str, Tensor], own: HandedBack) -> Estimator:
    """The estimator that ``describe`` described, given what the user handed back to ``load``."""
    space, layout = build_bijection(description["bijection"]), Layout.build(description["layout"])
    spec, state = build_spec(description["spec"], own), upgraded(state, layout, space.dim)
    form = _form_in(state)
    compression = form and Compression.build(form, layout, space.dim, spec.summaries)
    method = method_named(description["kind"], trainable=False)
    estimator = method(spec, space, layout, description["names"], compression)
    estimator.load_state_dict(state)
    return estimator
