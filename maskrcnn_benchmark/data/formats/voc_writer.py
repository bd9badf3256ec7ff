"""Write a data set in Pascal VOC's layout, with its masks as polygons and as images."""

import re
from collections.abc import Collection
from xml.etree import ElementTree

import numpy as np

from maskrcnn_benchmark.data.formats.mask_images import CLASS_MASKS, OBJECT_MASKS, encode_values
from maskrcnn_benchmark.data.formats.writing import MOST_PNG_PIXELS, Destination, Instance, Item

_UNWRITABLE = re.compile("[\\x00-\\x1f\\x85\\u2028\\u2029\\ud800-\\udfff\\ufffe\\uffff]")
"""Characters that XML or a list of lines cannot hold."""


def write_voc(destination: Destination) -> None:
    """Write VOC's layout: XML files, images, lists of splits, and images of any masks."""
    names = [_UNWRITABLE.sub("_", name) for name in destination.classes.names]
    changed = len(set(destination.classes.names) - set(names))
    if changed:
        destination.lose("class names had control characters, which became _", changed)
    destination.write("classes.txt", "".join(f"{name}\n" for name in names))
    for split, items in destination.splits.items():
        lists: dict[str, list[Item]] = {"Main": items}
        for item in items:
            masked = [instance for instance in item.instances if instance.has_mask]
            width, height = item.size
            is_segmented = bool(masked) and width * height <= MOST_PNG_PIXELS
            if is_segmented:
                lists.setdefault("Segmentation", []).append(item)
                incomplete = _write_masks(item, destination)
            else:
                incomplete = set(masked)
                if masked:
                    destination.lose(f"images are too large for {OBJECT_MASKS}/, and have polygons")
            xml = _xml(item, is_segmented, incomplete, destination)
            destination.write(f"Annotations/{item.stem}.xml", xml)
            destination.add_image(item, "JPEGImages")
        for task, listed in lists.items():
            text = "".join(f"{item.stem}\n" for item in listed)
            destination.write(f"ImageSets/{task}/{split}.txt", text)
    if (destination.folder / CLASS_MASKS).exists():
        destination.write("class_names.txt", "".join(f"{n}\n" for n in ["_background_", *names]))


def _xml(
    item: Item, is_segmented: bool, incomplete: Collection[Instance], destination: Destination
) -> bytes:
    """The content of one image's XML file.

    The `incomplete` objects have no whole mask in a mask image, so they are traced into polygons.
    """

    def add(parent: ElementTree.Element, tag: str, **fields: object) -> ElementTree.Element:
        """Add a `tag` element to `parent`, with a child for each field, and return it.

        Without a tag, the fields go into `parent` itself.
        """
        element = ElementTree.SubElement(parent, tag) if tag else parent
        for name, value in fields.items():
            ElementTree.SubElement(element, name).text = _UNWRITABLE.sub("_", str(value))
        return element

    root = add(ElementTree.Element("annotation"), "", folder="JPEGImages", filename=item.name)
    add(root, "size", width=item.size[0], height=item.size[1], depth=3)
    add(root, "", segmented=int(is_segmented))
    for instance in item.instances:
        destination.lose_rotation(instance)
        # Most readers of VOC take whole numbers only.
        x1, y1, x2, y2 = map(round, instance.corners)
        x2, y2 = max(x2, x1 + 1), max(y2, y1 + 1)
        if not np.allclose((x1, y1, x2, y2), instance.corners, rtol=0, atol=0.01):
            destination.lose("boxes were rounded to whole pixels")
        if instance.keypoints[:, 2].any():
            destination.lose("objects lost their keypoints")
        flags = {"pose": "Unspecified", "truncated": 0, "difficult": int(instance.is_crowd)}
        element = add(root, "object", name=instance.name, **flags)
        add(element, "bndbox", xmin=x1 + 1, ymin=y1 + 1, xmax=x2, ymax=y2)
        polygons = instance.polygons
        if instance.has_pixels and instance in incomplete:
            polygons = [ring.ravel().tolist() for ring in destination.outline(instance)]
        for polygon in polygons:
            tags = {}
            for number, (x, y) in enumerate(zip(polygon[::2], polygon[1::2]), 1):
                tags[f"x{number}"] = f"{x + 1:.10g}"
                tags[f"y{number}"] = f"{y + 1:.10g}"
            add(element, "polygon", **tags)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode").encode() + b"\n"


def _write_masks(item: Item, destination: Destination) -> set[Instance]:
    """Write the images of objects and of classes, and return the objects that they show in part.

    A pixel has one object, so where masks overlap it goes to the smallest.
    """
    instances = item.instances
    values = np.zeros(item.size[::-1], np.int32)
    is_covered = np.zeros(len(instances) + 1, bool)
    numbered = [
        (number, instance) for number, instance in enumerate(instances, 1) if instance.has_mask
    ]
    for number, instance in sorted(numbered, key=lambda pair: -item.table.areas[pair[1].index]):
        window = instance.window()
        part = values[window.place]
        is_covered[part[window.mask]] = True
        part[window.mask] = number
    covered = {instance for number, instance in numbered if is_covered[number]}
    if covered:
        what = f"masks lie partly under smaller ones in {OBJECT_MASKS}/, and are whole as polygons"
        destination.lose(what, len(covered))
    labels = np.array([0, *(instance.label for instance in instances)], np.int32)
    destination.write(f"{OBJECT_MASKS}/{item.stem}.png", encode_values(values))
    destination.write(f"{CLASS_MASKS}/{item.stem}.png", encode_values(labels[values]))
    return covered
