"""Refuse a model's detections where they would be taken for labels."""

from collections.abc import Iterator

from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.formats.survey import Survey


def predictions_as_labels(found: Survey) -> Iterator[Finding]:
    """Yield an error for each source in a folder whose objects are a model's detections.

    A file that the user names is taken as meant, and is not refused.
    """
    if not found.top.is_dir():
        return
    for source in found.sources:
        if source.predicted:
            what = (
                f"every object of these images has a score in {source.entry}, so they are "
                "predictions and not labels. Move them away. If someone has checked them, set "
                "DATASETS.PREDICTIONS_AS_LABELS True"
            )
            yield Finding("error", what, source.predicted)
