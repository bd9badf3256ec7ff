"""Data formats. Each is one module, and is registered here. Of two that fit, the earlier wins."""

from maskrcnn_benchmark.data.formats import (
    box_csv,
    cifar,
    cityscapes,
    class_folders,
    coco,
    cvat,
    dota,
    instance_masks,
    label_studio,
    labelme,
    via,
    voc,
    yolo,
)

FORMATS = (
    coco.FORMAT,
    label_studio.FORMAT,
    via.FORMAT,
    cvat.FORMAT,
    labelme.FORMAT,
    voc.FORMAT,
    dota.FORMAT,
    yolo.FORMAT,
    box_csv.FORMAT,
    cityscapes.FORMAT,
    instance_masks.FORMAT,
)
CLASSIFIER_FORMATS = (cifar.FORMAT, class_folders.FORMAT)
WRITERS = {name: write for form in FORMATS for name, write in form.writers.items()}
