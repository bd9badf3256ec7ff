"""Write a data set as CVAT's XML for images, in the form that its import of a project reads.

That import passes over `<mask>` elements, so masks are polygons. It makes no skeleton labels, so
the labels are also written as the JSON of CVAT's raw label editor.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NotRequired, TypedDict
from xml.etree.ElementTree import Element, SubElement, tostring

from maskrcnn_benchmark.data.formats.drawings import CROWD, Point
from maskrcnn_benchmark.data.formats.parts import Parts, as_rectangle, keypoint_names, parts_of
from maskrcnn_benchmark.data.formats.writing import Destination, Instance

RAW_LABELS = "cvat_labels.json"


class _Attribute(TypedDict):
    """An attribute of a label, in the JSON of CVAT's raw label editor."""

    name: str
    mutable: bool
    input_type: str
    default_value: str
    values: list[str]


class _Label(TypedDict):
    """A label, in the JSON of CVAT's raw label editor."""

    name: str
    type: str
    attributes: list[_Attribute]
    svg: NotRequired[str]
    sublabels: NotRequired[list["_Label"]]


_CROWD = _Attribute(
    name=CROWD, mutable=False, input_type="checkbox", default_value="false", values=["false"]
)
_SCORE = _Attribute(
    name="score", mutable=False, input_type="number", default_value="1", values=["0", "1", "0.0001"]
)
"""A shape that the user adds is certain. The values are the least, the most and the step."""


def write_cvat(destination: Destination) -> None:
    """Write a project with a subset for each split. Keypoints are skeletons grouped with boxes."""
    keypoints = keypoint_names(destination)
    skeleton = "keypoints"
    while skeleton in destination.classes.names:
        skeleton += "_"
    document = Element("annotations")
    _add_children(document, version="1.1")
    project = SubElement(SubElement(document, "meta"), "project")
    _add_children(project, name="data", subsets="\n".join(destination.splits))
    tasks = SubElement(project, "tasks")
    task_ids = {split: str(number) for number, split in enumerate(destination.splits, 1)}
    for split, split_items in destination.splits.items():
        task = _add_children(
            SubElement(tasks, "task"), id=task_ids[split], name=split, subset=split
        )
        _add_children(task, size=str(len(split_items)), mode="annotation")
    labels = _labels(destination, skeleton, keypoints)
    destination.write(RAW_LABELS, json.dumps(labels, indent=2) + "\n")
    SubElement(project, "labels").extend(list(_label_elements(labels)))
    items = [(split, item) for split, members in destination.splits.items() for item in members]
    for number, (split, item) in enumerate(items):
        destination.add_image(item, f"images/{split}")
        image = SubElement(document, "image", id=str(number), name=item.name, subset=split)
        image.set("task_id", task_ids[split])
        image.attrib.update(width=str(item.size[0]), height=str(item.size[1]))
        for group, instance in enumerate(item.instances, 1):
            parts = parts_of(instance, destination, largest_patch=0)
            shapes = list(_shapes(instance, parts, destination))
            if parts.keypoints:
                shapes.append(_skeleton(skeleton, keypoints, parts))
            for shape in shapes:
                shape.attrib.update(
                    source="file" if instance.score is None else "auto", z_order="0"
                )
                if parts.are_several:
                    shape.set("group_id", str(group))
            image.extend(shapes)
    destination.write_xml("annotations.xml", document)


def _add_children(parent: Element, /, **texts: str) -> Element:
    """Add a child element with text for each keyword argument, and return `parent`."""
    for tag, text in texts.items():
        SubElement(parent, tag).text = text
    return parent


def _labels(destination: Destination, skeleton: str, keypoints: Sequence[str]) -> list[_Label]:
    """CVAT's labels: one for each class and, if there are keypoints, one named `skeleton`."""
    tables = {item.table for items in destination.splits.values() for item in items}
    attributes = []
    if any(table.crowd.any() for table in tables):
        attributes.append(_CROWD)
    if destination.has_scores:
        attributes.append(_SCORE)
    names = destination.classes.names
    labels = [_Label(name=name, type="any", attributes=attributes) for name in names]
    if keypoints:
        points = [_Label(name=name, type="points", attributes=[]) for name in keypoints]
        svg = "\n".join(_svg_nodes(keypoints))
        labels.append(
            _Label(name=skeleton, type="skeleton", attributes=[], svg=svg, sublabels=points)
        )
    return labels


def _label_elements(labels: Sequence[_Label], parent: str | None = None) -> Iterator[Element]:
    """Yield a `<label>` element for each label. A skeleton's points follow it as its children.

    They are not nested in it, but name it as their `parent`.
    """
    for label in labels:
        element = _add_children(Element("label"), name=label["name"], type=label["type"])
        attributes = SubElement(element, "attributes")
        for attribute in label["attributes"]:
            _add_children(
                SubElement(attributes, "attribute"),
                name=attribute["name"],
                mutable=str(attribute["mutable"]),
                input_type=attribute["input_type"],
                default_value=attribute["default_value"],
                values="\n".join(attribute["values"]),
            )
        if "svg" in label:
            _add_children(element, svg=label["svg"])
        if parent is not None:
            _add_children(element, parent=parent)
        yield element
        yield from _label_elements(label.get("sublabels", []), label["name"])


def _svg_nodes(keypoints: Sequence[str]) -> Iterator[str]:
    """Yield an SVG node for each keypoint, on a circle. CVAT draws a new skeleton from these."""
    for number, name in enumerate(keypoints, 1):
        angle = math.tau * number / len(keypoints)
        x, y = 50 + 40 * math.cos(angle), 50 + 40 * math.sin(angle)
        node = Element("circle", r="1.5", cx=f"{x:.2f}", cy=f"{y:.2f}")
        data = {"type": "element node", "element-id": number, "node-id": number, "label-name": name}
        node.attrib.update({f"data-{key}": str(value) for key, value in data.items()})
        yield tostring(node, "unicode", short_empty_elements=False)


def _format_points(points: Iterable[Point]) -> str:
    """Format points as CVAT does, "x,y;x,y;..."."""
    return ";".join(f"{x:.10g},{y:.10g}" for x, y in points)


def _shapes(instance: Instance, parts: Parts, destination: Destination) -> Iterator[Element]:
    """Yield the `<box>` and `<polygon>` elements of one object."""

    def shape(tag: str, **values: str) -> Element:
        """An element with the object's label, its crowd flag and its score."""
        element = Element(tag, {"label": instance.name, "occluded": "0"} | values)
        if instance.is_crowd:
            SubElement(element, "attribute", name=CROWD).text = "true"
        if instance.score is not None:
            SubElement(element, "attribute", name="score").text = str(instance.score)
        return element

    def box(sides: Sequence[float]) -> Element:
        """A `<box>` element with these left, top, right and bottom sides."""
        named = zip(("xtl", "ytl", "xbr", "ybr"), sides, strict=True)
        return shape("box", **{name: f"{value:.10g}" for name, value in named})

    if parts.rotated_box:
        x, y, width, height, degrees = as_rectangle(instance, destination)
        element = box((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
        element.set("rotation", f"{degrees:.10g}")
        yield element
    if parts.box:
        yield box(parts.box)
    for polygon in parts.polygons:
        yield shape("polygon", points=_format_points(polygon))


def _skeleton(label: str, keypoints: Sequence[str], parts: Parts) -> Element:
    """The `<skeleton>` element for one object's keypoints.

    An unlabelled point is marked as outside, and lies on a labelled one so as to stretch no bounds.
    """
    skeleton = Element("skeleton", label=label)
    first_x, first_y, _ = next(iter(parts.keypoints.values()))
    unlabelled = (first_x, first_y, 0)
    for name in keypoints:
        x, y, visibility = parts.keypoints.get(name, unlabelled)
        point = SubElement(
            skeleton, "points", label=name, source="file", points=_format_points([(x, y)])
        )
        point.set("outside", str(int(visibility == 0)))
        point.set("occluded", str(int(0 < visibility < 2)))
    return skeleton
