"""The candidates that the settings ask for, each knowing how it is made."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from recallbench.base.errors import BadInput
from recallbench.base.progress import Progress
from recallbench.data import Dataset, open_dataset
from recallbench.studies.dims.derived import Recipe
from recallbench.studies.dims.embedding import Embedding
from recallbench.studies.dims.projection import principal_components, truncations, unchanged
from recallbench.studies.dims.settings import BYTES_PER_VALUE, DimsSettings, Source
from recallbench.studies.dims.storage import PROCEDURES


@dataclass(frozen=True, eq=False)
class Candidate:
    # Safe as a file name, and unique within a comparison.
    name: str
    # "original", "trained", "pca", "svd" or "truncate".
    method: str
    # One for each training seed. The first is the one that is served and exported.
    recipes: tuple[Recipe, ...]
    supported: bool = True

    @property
    def dim(self) -> int:
        return self.recipes[0].projection.width

    @property
    def storage(self) -> str:
        return self.recipes[0].storage_kind

    @property
    def bytes_per_vector(self) -> int:
        """The cost that selection goes by. Leaving items out does not lower it."""
        return self.dim * BYTES_PER_VALUE[self.storage]

    @property
    def procedure(self) -> str:
        declared = " The model is declared to be trained for it (Matryoshka)."
        support = declared if self.supported else " Unsupported: the model is not declared to be trained for it."
        made = self.recipes[0].projection.procedure + support * (self.method == "truncate") + PROCEDURES[self.storage]
        others = ", ".join(recipe.embedding.source.manifest.name for recipe in self.recipes[1:])
        return f"{made} Likewise for the other seeds: {others}." if others else made

    def stored_as(self, kind: str) -> "Candidate":
        if kind == self.storage:
            return self
        recipes = tuple(replace(_on_unit_sphere(recipe), storage_kind=kind) for recipe in self.recipes)
        return replace(self, name=f"{self.name}-{kind}", recipes=recipes)


def plan_candidates(data: Dataset, settings: DimsSettings, progress: Progress) -> tuple[Candidate, list[Candidate]]:
    """The baseline, and the candidates from the cheapest up."""
    for flag, widths in (("--dims", settings.dims), ("--matryoshka", settings.matryoshka)):
        if wrong := [width for width in widths if not 1 <= width <= data.dimension]:
            raise BadInput(f"{flag} must be from 1 to {data.dimension}, the width of {data.path.name}, not {wrong[0]}.")
    groups = [[data, *map(open_dataset, settings.baseline_seeds)], *map(_seeds, settings.trained)]
    _check_groups(groups)
    baseline = _as_imported(f"original-{data.dimension}", "original", groups[0], data)
    trained = [_as_imported(_trained_name(group), "trained", group, data) for group in groups[1:]]
    shapes = [baseline, *_reduced(baseline, settings, data.judgments is not None, progress), *trained]
    stored = (shape.stored_as(kind) for shape in shapes for kind in dict.fromkeys(settings.storage))
    candidates = _named_apart([baseline, *(candidate for candidate in stored if candidate is not baseline)])
    return baseline, sorted(candidates[1:], key=lambda candidate: candidate.bytes_per_vector)


def centring_alone(candidates: Sequence[Candidate]) -> Candidate | None:
    """The vectors as PCA centres them, with nothing dropped or rounded, if that can change a ranking."""
    pca = next((one for one in candidates if one.method == "pca"), None)
    if pca is None or not pca.recipes[0].projection.mean.any() or pca.recipes[0].embedding.source.metric == "l2":
        return None
    recipes = (Recipe(one.embedding, one.projection.centring_alone(), "float32") for one in pca.recipes)
    return Candidate("the centred vectors", "pca", tuple(recipes))


def _seeds(entry: Source | Sequence[Source]) -> list[Dataset]:
    return [open_dataset(entry)] if isinstance(entry, Dataset | Path | str) else list(map(open_dataset, entry))


def _check_groups(groups: Sequence[Sequence[Dataset]]) -> None:
    if not all(groups):
        raise BadInput("--trained needs a dataset, or several apart by commas.")
    path, uses = Counter(dataset.path.resolve() for group in groups for dataset in group).most_common(1)[0]
    if uses > 1:
        raise BadInput(f"{path} is given {uses} times. Each dataset can be in one candidate, once.")
    for first, *others in groups:
        for other in others:
            if (other.dimension, other.metric) != (first.dimension, first.metric):
                raise BadInput(
                    f"{first.path} ({first.dimension}, {first.metric}) and {other.path} ({other.dimension}, "
                    f"{other.metric}) cannot be seeds of one model. Give each model a --trained of its own."
                )


def _as_imported(name: str, method: str, seeds: Sequence[Dataset], data: Dataset) -> Candidate:
    recipes = (Recipe(Embedding.of(seed, data), unchanged(seed, normalise=False), "float32") for seed in seeds)
    return Candidate(name, method, tuple(recipes))


def _reduced(baseline: Candidate, settings: DimsSettings, judged: bool, progress: Progress) -> Iterator[Candidate]:
    """Each of the baseline's seeds is reduced apart, so that like is paired with like."""
    widths, embeddings = sorted(set(settings.dims)), [recipe.embedding for recipe in baseline.recipes]
    for method in settings.methods if widths else ():
        by_seed = [
            principal_components(one.source, widths, progress, judged=judged, method=method)
            if method != "truncate"
            else truncations(one.source, widths)
            for one in embeddings
        ]
        for width, projections in zip(widths, zip(*by_seed, strict=True), strict=True):
            recipes = (Recipe(one, made, "float32") for one, made in zip(embeddings, projections, strict=True))
            supported = method != "truncate" or width in (*settings.matryoshka, baseline.dim)
            yield Candidate(f"{method}-{width}", method, tuple(recipes), supported)


def _on_unit_sphere(recipe: Recipe) -> Recipe:
    """Under cosine, bits spent on a vector's length would be wasted."""
    source = recipe.embedding.source
    if recipe.projection.method == "original" and source.metric == "cosine":
        return replace(recipe, projection=unchanged(source, normalise=True))
    return recipe


def _trained_name(seeds: Sequence[Dataset]) -> str:
    """A mean over several seeds must not go by the name of one."""
    slug = re.sub(r"[^a-z0-9]+", "-", seeds[0].manifest.name.lower())[:60].strip("-")
    return slug if slug and len(seeds) == 1 else f"trained-{seeds[0].dimension}"


def _named_apart(candidates: Sequence[Candidate]) -> list[Candidate]:
    """No name has a dot, so a numbered name cannot meet another."""
    seen: Counter[str] = Counter()
    named = []
    for candidate in candidates:
        seen[candidate.name] += 1
        count = seen[candidate.name]
        named.append(candidate if count == 1 else replace(candidate, name=f"{candidate.name}.{count}"))
    return named
