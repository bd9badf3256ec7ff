"""Write a data set in a format, so that its pre-labels are still known as such."""

from maskrcnn_benchmark.data.formats import WRITERS, provenance
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.formats.geojson import write_geojson
from maskrcnn_benchmark.data.formats.label_images import write_label_images
from maskrcnn_benchmark.data.formats.survey import survey
from maskrcnn_benchmark.data.formats.writing import Destination

MASKS = "masks"
GEOJSON = "geojson"
_ALL_WRITERS = WRITERS | {MASKS: write_label_images, GEOJSON: write_geojson}
"""The formats for labels, and those for viewers, from which not every label can be read back."""


def write_data_set(destination: Destination, format_name: str) -> None:
    """Write a destination's splits in the named format, with fingerprints of any pre-labels."""
    _ALL_WRITERS[format_name](destination)
    if format_name == GEOJSON:  # It is never read.
        return
    items = [item for split in destination.splits.values() for item in split]
    is_prelabelled = {table: table.is_prelabelled() for table in {item.table for item in items}}
    fingerprints = {
        provenance.key_of(item.name): provenance.fingerprint(item.table, item.row)
        for item in items
        if is_prelabelled[item.table][item.row]
    }
    if not fingerprints:
        return
    # Formats round numbers and lose details, so the labels count as they are read back.
    with reading_once():
        tables = [source.table for source in survey(destination.folder).sources if source.table]
    for table in tables:
        for row, key in enumerate(map(provenance.key_of, table.file_names)):
            if key in fingerprints:
                fingerprints[key] = provenance.fingerprint(table, row)
    destination.write(provenance.FINGERPRINTS, provenance.encode(fingerprints))
