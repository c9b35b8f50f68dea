"""What the loaders of object detectors share. Their graphs take an `image` of bytes, and give `objects`."""

from itertools import islice

from PIL import Image

from ortserve.builder.originals.base import Original, SourceGraph
from ortserve.builder.sample_media import VARYING_SIZES, probe_images, sample_images
from ortserve.bundle.manifest import GraphSpec, InputSpec
from ortserve.config.source import Source
from ortserve.errors import ConfigError
from ortserve.tasks.common.image_recipe import ImageRecipe

_MOST_PROBES = 4  # each may take a second, at every start
_MOST_JUDGED = 264  # each takes megabytes in the bundle


def detector_probes(source: Source) -> list[Image.Image]:
    return probe_images(source.samples, VARYING_SIZES)[:_MOST_PROBES]


def detector_graph(
    original: Original, recipe: ImageRecipe, source: Source, fixed_batch: int | None = None, is_grid: bool = False
) -> SourceGraph:
    """With `is_grid`, each object has a fixed position in the output. Otherwise rounding may change their order."""
    spec = GraphSpec(inputs=(InputSpec(name="image", dtype="uint8", shape=recipe.shape),), fixed_batch=fixed_batch)
    rows = [{"image": recipe.as_bytes(image)} for image in detector_probes(source)]
    evaluation = ({"image": recipe.as_bytes(x)} for x in islice(sample_images(source.samples), _MOST_JUDGED))
    return SourceGraph(original, spec, rows, evaluation, unordered=() if is_grid else ("objects",))


def detector_labels(source: Source, own: list[str], advice: str = "") -> list[str]:
    if source.labels and len(source.labels) != len(own):
        raise ConfigError(f"labels: there are {len(source.labels)}, but the model has {len(own)} classes{advice}")
    return list(source.labels or own)
