"""From observations as users give them to the features that a network reads."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._messages import listed, warn
from .._tensors import as_tensor, column_names
from ..nets import embeddings
from ..nets.embeddings import extents, filled
from ..nets.hiding import hide
from ..nets.scaling import Scaler
from ..nets.symbols import SymbolEmbedding, in_blocks
from .rows import event_text, fits, is_ragged, read_sequences, usable_rows
from .spec import EstimatorSpec

_NAMED: dict[str, Any] = {
    "mlp": embeddings.MlpEmbedding,
    "cnn": embeddings.ConvEmbedding,
    "sequence": embeddings.SequenceEmbedding,
    "symbols": SymbolEmbedding,
    "set": embeddings.SetEmbedding,
}
_UNUSUAL_LENGTH = 1.5


def _automatic(shape: tuple[int, ...]) -> str | None:
    """The embedding for rows that are too large to be read entry by entry."""
    sides = [side for side in shape if side > 1]
    if math.prod(shape) <= (2000 if len(sides) < 2 else 400) or len(shape) > 3:
        return None
    channels = embeddings.channel_axis(shape)
    return "cnn" if min(s for axis, s in enumerate(shape) if axis != channels) >= 12 else None


def _scaling_shape(shape: tuple[int, ...], spec: EstimatorSpec) -> tuple[int, ...]:
    """The shape of the scaling constants, which broadcast against a row."""
    mode, embedding = spec.z_score_x, spec.embedding_net
    if mode in ("structured", "none") or embedding == "symbols":
        return ()
    if spec.free_length:
        return shape[1:]
    if mode == "auto" and embedding == "cnn":
        channels = embeddings.channel_axis(shape)
        return tuple(side if axis == channels else 1 for axis, side in enumerate(shape))
    return () if mode == "auto" and isinstance(embedding, nn.Module) and len(shape) > 1 else shape


class Encoder(nn.Module):
    """``prepare`` scales rows and learns nothing; calling the module then embeds them.

    Attributes:
        spec: With the embedding that was chosen, or this encoder's copy of the user's module.
        size: The number of features.
    """

    lengths: Tensor

    def __init__(
        self,
        spec: EstimatorSpec,
        shape: tuple[int, ...],
        names: list[str] | None,
        automatic: bool = True,
    ) -> None:
        super().__init__()
        self.shape, self.names = tuple(shape), names
        choice = copy.deepcopy(spec.embedding_net)
        # Named columns are a table, whose neighbours have nothing to do with each other.
        choice = _automatic(self.shape) if automatic and choice is None and not names else choice
        self.spec = spec = replace(spec, embedding_net=choice)
        self.scaler = Scaler(_scaling_shape(self.shape, spec))
        self.scaled = spec.z_score_x != "none" and choice != "symbols"
        self.embedding: nn.Module | None = None
        self.size = math.prod(shape) * (1 + spec.allow_missing)
        if isinstance(choice, nn.Module):
            self.embedding, self.size = choice, _embedded_size(choice, self.shape)
            self.size += spec.allow_missing * self.size
        elif choice in _NAMED:
            named = _NAMED[choice](self.shape, spec.allow_missing)
            self.embedding, self.size = named, named.size
        if spec.free_length:
            self.size += 1 + spec.allow_missing
            self.register_buffer("lengths", torch.full((2,), float(shape[0])))

    @property
    def is_plain(self) -> bool:
        """Whether the prepared rows are the features themselves."""
        fixed = self.embedding is None or isinstance(self.embedding, SymbolEmbedding)
        return fixed and not self.spec.allow_missing

    def fit(self, x: Tensor) -> None:
        """Set the scaling, the usual lengths and any alphabet from training rows on the host."""
        if self.spec.free_length:
            self.lengths = torch.stack(extents(x).aminmax()).float()
        if isinstance(self.embedding, SymbolEmbedding):
            self.embedding.fit(x)
        logs = self.spec.z_score_x != "structured" and not (
            isinstance(self.spec.embedding_net, nn.Module) and not self.scaler.shape
        )
        if self.scaled and (constant := self.scaler.fit(x, logs)):
            shared = math.prod(self.scaler.shape) == 1 < math.prod(self.shape)
            warn(
                f"x is constant in {'every column' if shared else self._columns(constant)}. Such "
                "a column is only centred, and says nothing about the parameters."
            )

    def prepare(self, x: Tensor) -> Tensor:
        """Rows of any dtype and device as float32 on this one. NaN stays NaN."""
        device = self.scaler.low.device
        if isinstance(symbols := self.embedding, SymbolEmbedding):
            finish = self._embed if self.is_plain else torch.clone
            return in_blocks(lambda rows: finish(symbols.codes(rows).to(device)), x)
        rows = self.scaler(x) if self.scaled else x.float().to(device)
        return rows.flatten(1) if self.is_plain else rows

    def forward(self, prepared: Tensor) -> Tensor:
        """Features ``(n, size)``. In training mode, ``allow_missing`` first makes gaps."""
        if self.is_plain:
            return prepared
        return self._embed(self.with_gaps(prepared) if self.training else prepared)

    def with_gaps(self, prepared: Tensor) -> Tensor:
        """With ``allow_missing``, the rows with entries hidden at random."""
        if not self.spec.allow_missing:
            return prepared
        return hide(prepared, extents(prepared) if self.spec.free_length else None)

    def _embed(self, rows: Tensor) -> Tensor:
        gaps = self.spec.allow_missing
        if self.embedding is None:
            return filled(rows.flatten(1), gaps)
        if isinstance(self.spec.embedding_net, nn.Module):
            # The user's module has no input for the gaps, so it reads them as a second row.
            features = self.embedding(filled(rows, gaps, 0)).reshape(1 + gaps, len(rows), -1)
            return features.transpose(0, 1).flatten(1)
        features = [self.embedding(rows)]
        if self.spec.free_length:
            length = extents(rows).float()[:, None]
            # Training says nothing about other lengths, so the nearest one stands in for them.
            usual = length.clamp(*self.lengths.unbind()).log() - self.lengths.log().mean()
            seen = (~rows.isnan()).reshape(len(rows), -1).sum(1, keepdim=True) + 1 if gaps else None
            features += [usual] if seen is None else [usual, (seen / (length + 1)).log()]
        return torch.cat(features, -1)

    def observations(self, x: Any, single: bool = False) -> Tensor:
        """The user's observations, checked, as ``(m, *event)`` on their own device."""
        what, ragged = "The observation x", is_ragged(x)
        names = self.names if column_names(x) is not None else None
        rows = read_sequences(x, self.spec, what) if ragged else as_tensor(x, what, names).detach()
        given, event = tuple(rows.shape), event_text(self.shape, self.spec)
        rows = self._with_row_axis(rows)
        if self.spec.free_length and rows.numel() == 0:
            raise ValueError(f"{what} is an empty sequence; expected at least one step.")
        if not fits(rows, self.shape, self.spec) or len(rows) == 0:
            one = f"({event})" if self.spec.free_length else self.shape
            raise ValueError(
                f"{what} has shape {given}; expected {one}, as in training, "
                f"or (m, {event}) for m observations."
            )
        if single and len(rows) > 1:
            raise ValueError(
                f"x has shape {given}, which is {len(rows)} observations of shape "
                f"{tuple(rows.shape[1:])}; expected one. For several, use sample_batched, "
                "log_prob_batched or map_batched."
            )
        self._check_entries(rows, ragged)
        return rows

    def _with_row_axis(self, x: Tensor) -> Tensor:
        if not self.spec.free_length:
            one = x.shape == self.shape or (self.shape == (1,) and x.ndim < 2)
            return x.reshape(-1, *self.shape) if one else x
        if self.shape[1:] == (1,) and (x.ndim == 1 or (x.ndim == 2 and x.shape[1] != 1)):
            x = x[..., None]
        elif len(self.shape) == 1 and x.ndim == 2 and x.shape[1] == 1 and self.lengths[0] > 1:
            x = x[:, 0]
        return x[None] if x.ndim == len(self.shape) else x

    def _check_entries(self, x: Tensor, ragged: bool) -> None:
        spec = self.spec
        # NaN at the end is padding only where lengths vary; elsewhere it is a gap.
        if spec.free_length and not ragged and self.lengths[0] == self.lengths[1]:
            spec = replace(spec, embedding_net=None)
        broken = ~usable_rows(x, spec)
        if broken.any() and spec.allow_missing:
            raise ValueError(
                f"The observation x has inf, or nothing but NaN, in row {_rows(broken)}; expected "
                "finite entries, and NaN for those that were not observed."
            )
        if broken.any():
            raise ValueError(
                f"The observation x is not finite: it has NaN or inf in row {_rows(broken)}. "
                "Correct those entries, or if they were not observed, train with "
                "posterior_nn(allow_missing=True)."
            )
        if isinstance(symbols := self.embedding, SymbolEmbedding):
            unknown = in_blocks(lambda rows: symbols.codes(rows).isnan() & ~rows.isnan(), x).cpu()
            if unknown.any():
                raise ValueError(
                    f"The observation x has the symbol {_labels(x.cpu()[unknown])} in row "
                    f"{_rows(unknown.flatten(1).any(1))}, which is outside the training alphabet "
                    f"({_labels(symbols.labels.exact())}). Check how it is coded, or train on "
                    "simulations that produce it."
                )

    def warn_if_far(self, x: Tensor) -> None:
        """Warn of checked observations that are unlike any in training."""
        if self.spec.free_length:
            self._warn_of_lengths(x)
        far = in_blocks(self.scaler.far, x).cpu() if self.scaled else torch.zeros(())
        if far.any():
            entries = far.sum_to_size(self.scaler.shape or (1,)).flatten().nonzero()[:, 0].tolist()
            shared = math.prod(self.scaler.shape) == 1 < math.prod(self.shape)
            warn(
                "The observation is far outside the simulations in row "
                f"{_rows(far.flatten(1).any(1))}{'' if shared else f' ({self._columns(entries)})'}"
                ", so its posterior is a guess. Check its units, the prior and the simulator."
            )

    def _warn_of_lengths(self, x: Tensor) -> None:
        least, most = self.lengths.long().tolist()
        lengths = extents(x).cpu()
        # Training with gaps also saw rows that lack their end.
        given = torch.full_like(lengths, x.shape[1]) if self.spec.allow_missing else lengths
        short, long = given * _UNUSUAL_LENGTH < least, lengths > most * _UNUSUAL_LENGTH
        for word, unusual in (("shorter", short), ("longer", long)):
            if unusual.any():
                warn(
                    f"The observation in row {_rows(unusual)} has length "
                    f"{listed(lengths[unusual].tolist())}, much {word} than any in training "
                    f"({least} to {most}), so its posterior has the wrong width at best. Train on "
                    "simulations of that length."
                )

    def _columns(self, entries: list[int]) -> str:
        named = self.names and self.scaler.shape == self.shape
        return f"column {listed(self.names[i] if named and self.names else i for i in entries)}"


def _embedded_size(embedding: nn.Module, shape: tuple[int, ...]) -> int:
    embedding.cpu().float().eval()
    try:
        with torch.no_grad():
            out = embedding(torch.zeros(2, *shape))
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"embedding_net failed on a batch of shape {(2, *shape)}: {error}"
        ) from error
    if not isinstance(out, Tensor) or out.shape[:1] != (2,):
        given = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
        raise ValueError(f"embedding_net returned {given} for 2 rows; expected (2, features).")
    return out[0].numel()


def _rows(mask: Tensor) -> str:
    return listed(mask.nonzero()[:, 0].tolist())


def _labels(values: Tensor) -> str:
    return listed(f"{label:.16g}" for label in values.double().unique().tolist())
