"""Make labels and detections by hand, and read the pages that are written about them."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.evaluation.detections import Detections

RELEASE = Path(__file__).parent / "fixtures/format_1"


def data_set(images, classes=2):
    """Each image is a list of (label, box) or (label, box, crowd)."""
    builder = TableBuilder(Path("made"))
    for label in range(1, classes + 1):
        builder.add_class(label, f"class {label}")
    for id, objects in enumerate(images):
        builder.add_image(id, f"{id}.png", 1000, 1000)
        for label, box, *crowd in objects:
            builder.add_object(id, label, box=box, crowd=bool(crowd))
    return TableDataset(builder.build())


def detections(*rows):
    """From (label, box, score)."""
    labels, boxes, scores = zip(*rows) if rows else ((), (), ())
    return Detections(np.reshape(boxes, (-1, 4)) * 1.0, np.array(scores), np.array(labels, int))


def square(x, y=0):
    return [x, y, 50, 50]


class Page(HTMLParser):
    def __init__(self, folder, name="report.html"):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed((folder / name).read_text("utf-8"))
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data.strip())

    def has(self, titles):
        return titles & set(self.texts)
