"""Maps from one embedding space to a narrower one, applied to items and queries alike."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recallbench.base.errors import BadInput
from recallbench.base.progress import Progress
from recallbench.data import Dataset, Space
from recallbench.studies.dims.blocks import map_blocks
from recallbench.v1.arrays import Vectors

# The covariance matrix and its decomposition grow as the square and the cube of this.
MAX_PCA_DIMENSION = 8_192

# Enough rows at once that adding up their scatter matrices costs little beside making them.
_PCA_ROWS = 4_096
# Wide enough for vectors that were normalised in half precision.
_UNIT_TOLERANCE = 1e-2


@dataclass(frozen=True, eq=False, kw_only=True)
class Projection:
    source: Space
    mean: Vectors
    width: int
    # [source dimension, width]. None keeps the first `width` coordinates.
    axes: Vectors | None = None
    normalise_input: bool = False
    normalise_output: bool = False
    # "original", "pca", "svd" or "truncate".
    method: str
    # One sentence for the record.
    procedure: str

    def apply(self, vectors: NDArray[np.floating]) -> Vectors:
        if self.normalise_input:
            vectors = _normalised(vectors)
        vectors = vectors[:, : self.width] if self.axes is None else (vectors - self.mean) @ self.axes
        return np.ascontiguousarray(_normalised(vectors) if self.normalise_output else vectors, np.float32)

    @cached_property
    def space(self) -> Space:
        """The id covers every number in the map, so a refitted projection is another space."""
        if self.method == "original":
            return self.source
        digest = hashlib.sha256(repr((self.source.id, self.normalise_input, self.normalise_output)).encode())
        for array in (self.mean, self.axes):
            digest.update(b"" if array is None else array.tobytes())
        return self.source.model_copy(
            update={
                "id": f"{self.method}{self.width}:{digest.hexdigest()[:16]}",
                "preprocessing": self.source.preprocessing | {f"from {self.source.id}": self.procedure},
            }
        )

    def centring_alone(self) -> "Projection":
        return replace(self, width=len(self.mean), axes=np.eye(len(self.mean), dtype=np.float32))

    def arrays(self) -> dict[str, Any]:
        """What production needs, in one form for every method."""
        return {
            "space": self.space.id,
            "source_space": self.source.id,
            "normalise_input": self.normalise_input,
            "mean": self.mean,
            "axes": np.eye(len(self.mean), self.width, dtype=np.float32) if self.axes is None else self.axes,
            "normalise_output": self.normalise_output,
        }


def unchanged(dataset: Dataset, *, normalise: bool) -> Projection:
    return Projection(
        source=dataset.manifest.space,
        mean=np.zeros(dataset.dimension, np.float32),
        width=dataset.dimension,
        normalise_output=normalise,
        method="original",
        procedure=f"The vectors of {dataset.manifest.name}, at their own width.",
    )


def truncations(dataset: Dataset, widths: Iterable[int]) -> list[Projection]:
    """Renormalising is left out only where it would erase lengths that the score depends on."""
    renormalise = dataset.metric == "cosine" or all(
        map_blocks(lambda block: np.abs(_lengths(block) - 1).max() < _UNIT_TOLERANCE, dataset.vectors)
    )
    how = "renormalised" if renormalise else "not renormalised, because lengths differ and count in the score"
    return [
        Projection(
            source=dataset.manifest.space,
            mean=np.zeros(dataset.dimension, np.float32),
            width=width,
            normalise_output=renormalise,
            method="truncate",
            procedure=f"The first {width} of {dataset.dimension} coordinates, {how}.",
        )
        for width in widths
    ]


def principal_components(
    dataset: Dataset, widths: Iterable[int], progress: Progress, *, judged: bool = True, method: str = "pca"
) -> list[Projection]:
    """One pass over the training set, else the corpus, serves every width. It never sees a query.

    Unless it will be `judged` by relevance, a projection can only be held to the original ranking. The method
    "svd" never centres.
    """
    part, rows = ("corpus", dataset.vectors) if dataset.training is None else ("training set", dataset.training)
    widths = list(widths)
    if dataset.dimension > MAX_PCA_DIMENSION:
        raise BadInput(f"PCA takes up to {MAX_PCA_DIMENSION:,} dimensions, not {dataset.dimension:,}.")
    if max(widths) > len(rows):
        raise BadInput(f"PCA cannot find {max(widths)} axes from the {len(rows):,} vectors of the {part}.")
    # Lengths mean nothing to a cosine. Moving the origin changes how cosines and inner products rank, even at full
    # width. For cosines that often improves relevance, which only judgments can show.
    cosine = dataset.metric == "cosine"
    centred = method == "pca" and (dataset.metric == "l2" or (cosine and judged))
    with progress.step(f"Fitting PCA on the {part}", len(rows)) as advance:
        moments = _Moments(centred)
        for start in range(0, len(rows), _PCA_ROWS):
            block = np.asarray(rows[start : start + _PCA_ROWS])
            moments.add(_normalised(block) if cosine else block)
            advance(len(block))
        mean, variances, axes = moments.decompose()
    kept = np.cumsum(variances) / (variances.sum() or 1)
    return [
        Projection(
            source=dataset.manifest.space,
            mean=mean,
            width=width,
            axes=np.ascontiguousarray(axes[:, :width]),
            normalise_input=cosine,
            normalise_output=cosine,
            method=method,
            procedure=(
                f"PCA from {dataset.dimension} to {width}, fitted on the {part} ({len(rows):,} vectors), "
                f"{'centred' if centred else 'not centred'}, not whitened; it keeps {kept[width - 1]:.1%} of the "
                f"{'variance' if centred else 'squared length'}."
            ),
        )
        for width in widths
    ]


class _Moments:
    """Each block is centred on its own mean and then merged, so that data far from the origin loses no digits."""

    def __init__(self, centred: bool) -> None:
        self._centred, self._count = centred, 0
        self._mean: Any = 0.0
        self._scatter: Any = 0.0

    def add(self, block: NDArray[np.floating]) -> None:
        rows = block.astype(np.float64)
        if self._centred:
            mean = rows.mean(axis=0)
            shift, share = mean - self._mean, len(rows) / (self._count + len(rows))
            rows -= mean
            self._scatter += np.outer(shift, shift * (self._count * share))
            self._mean += shift * share
        self._scatter += rows.T @ rows
        self._count += len(rows)

    def decompose(self) -> tuple[Vectors, NDArray[np.float64], Vectors]:
        """The mean, then variances and axes from the largest down."""
        variances, axes = np.linalg.eigh(self._scatter)
        # An axis and its opposite are equally right, so the one whose largest coordinate is positive is taken.
        axes *= np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(axes))])
        mean = np.broadcast_to(self._mean, len(axes)).astype(np.float32)
        return mean, variances[::-1].clip(0), axes[:, ::-1].astype(np.float32)


def _lengths(vectors: NDArray[np.floating]) -> NDArray[np.floating]:
    lengths: NDArray[np.floating] = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return lengths


def _normalised(vectors: NDArray[np.floating]) -> NDArray[np.floating]:
    lengths = _lengths(vectors)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1)[:, None])
