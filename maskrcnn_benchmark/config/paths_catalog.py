"""Where named data sets lie and named weights are downloaded from.

To add names, copy this file, edit the copy and point PATHS_CATALOG at it.
"""

import os
from typing import Any

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.spelling import suggest

Entry = dict[str, Any]
"""A data set's paths and options, by the names of its class's arguments."""


def _coco() -> dict[str, Entry]:
    """The catalog's entries for the instances and keypoints of COCO 2014 and 2017."""
    splits_2014 = ("train", "val", "minival", "valminusminival")
    return {
        f"{prefix}coco_{year}_{split}": {
            "img_dir": f"coco/{'train' if split == 'train' else 'val'}{year}",
            "ann_file": f"coco/annotations/{kind}_{split}{year}.json",
        }
        for prefix, kind in (("", "instances"), ("keypoints_", "person_keypoints"))
        for year, splits in ((2017, ("train", "val")), (2014, splits_2014))
        for split in splits
    }


def _voc() -> dict[str, Entry]:
    """The catalog's entries for Pascal VOC 2007 and 2012, in VOC's format and in COCO's."""
    entries: dict[str, Entry] = {}
    for year in (2007, 2012):
        folder = f"voc/VOC{year}"
        for split in ("train", "val", "test"):
            entries[f"voc_{year}_{split}"] = {"data_dir": folder, "split": split}
            if (year, split) != (2012, "test"):  # Its annotations are not public.
                entries[f"voc_{year}_{split}_cocostyle"] = {
                    "img_dir": f"{folder}/JPEGImages",
                    "ann_file": f"{folder}/Annotations/pascal_{split}{year}.json",
                }
    return entries


def _cityscapes() -> dict[str, Entry]:
    """The catalog's entries for Cityscapes, in COCO's format and as its own polygons or masks."""
    entries: dict[str, Entry] = {
        f"cityscapes_fine_instanceonly_seg_{split}_cocostyle": {
            "img_dir": "cityscapes/images",
            "ann_file": f"cityscapes/annotations/instancesonly_filtered_gtFine_{split}.json",
        }
        for split in ("train", "val", "test")
    }
    for mode in ("poly", "mask"):
        name = f"cityscapes_{mode}_instance"
        for split, slash in (("train", "/"), ("val", "")):
            entries[f"{name}_{split}"] = {
                "img_dir": f"cityscapes/leftImg8bit{slash}",
                "ann_dir": f"cityscapes/gtFine{slash}",
                "split": split,
                "mode": mode,
            }
        entries[f"{name}_minival"] = {**entries[f"{name}_val"], "mini": 10}
    return entries


class DatasetCatalog:
    """Data sets by name. An entry's keys tell its format; its paths are relative to DATA_DIR."""

    DATA_DIR = "datasets"
    DATASETS = _coco() | _voc() | _cityscapes()

    @classmethod
    def get(cls, name: str) -> dict[str, Any]:
        """The name of a data set's class under "factory", and its arguments under "args"."""
        if name not in cls.DATASETS:
            raise InputError(
                f"The catalog has no data set {name!r}.{suggest(name, cls.DATASETS)} "
                "Give a catalog name or the path of an annotation file."
            )
        args = dict(cls.DATASETS[name])
        for key in args.keys() & {"img_dir", "ann_file", "ann_dir", "data_dir"}:
            args[key] = os.path.join(cls.DATA_DIR, args[key])
        if "ann_file" in args:
            args["root"] = args.pop("img_dir")
            return {"factory": "COCODataset", "args": args}
        factory = "CityScapesDataset" if "ann_dir" in args else "PascalVOCDataset"
        return {"factory": factory, "args": args}


class ModelCatalog:
    """Detectron's weights, by the name that follows `catalog://`."""

    S3_C2_DETECTRON_URL = "https://dl.fbaipublicfiles.com/detectron"
    C2_IMAGENET_MODELS = {
        "MSRA/R-50": "ImageNetPretrained/MSRA/R-50.pkl",
        "MSRA/R-50-GN": "ImageNetPretrained/47261647/R-50-GN.pkl",
        "MSRA/R-101": "ImageNetPretrained/MSRA/R-101.pkl",
        "MSRA/R-101-GN": "ImageNetPretrained/47592356/R-101-GN.pkl",
        "FAIR/20171220/X-101-32x8d": "ImageNetPretrained/20171220/X-101-32x8d.pkl",
    }
    C2_DETECTRON_SUFFIX = (
        "output/train/{}coco_2014_train%3A{}coco_2014_valminusminival"
        "/generalized_rcnn/model_final.pkl"
    )
    C2_DETECTRON_MODELS = {
        "35857197/e2e_faster_rcnn_R-50-C4_1x": "01_33_49.iAX0mXvW",
        "35857345/e2e_faster_rcnn_R-50-FPN_1x": "01_36_30.cUF7QR7I",
        "35857890/e2e_faster_rcnn_R-101-FPN_1x": "01_38_50.sNxI7sX7",
        "36761737/e2e_faster_rcnn_X-101-32x8d-FPN_1x": "06_31_39.5MIHi1fZ",
        "35858791/e2e_mask_rcnn_R-50-C4_1x": "01_45_57.ZgkA7hPB",
        "35858933/e2e_mask_rcnn_R-50-FPN_1x": "01_48_14.DzEQe4wC",
        "35861795/e2e_mask_rcnn_R-101-FPN_1x": "02_31_37.KqyEK4tT",
        "36761843/e2e_mask_rcnn_X-101-32x8d-FPN_1x": "06_35_59.RZotkLKI",
        "37129812/e2e_mask_rcnn_X-152-32x8d-FPN-IN5k_1.44x": "09_35_36.8pzTQKYK",
        "37697547/e2e_keypoint_rcnn_R-50-FPN_1x": "08_42_54.kdzV35ao",
    }

    @classmethod
    def get(cls, name: str) -> str:
        """The URL of the named weights."""
        known = {
            f"ImageNetPretrained/{model}": cls.get_c2_imagenet_pretrained
            for model in cls.C2_IMAGENET_MODELS
        } | {
            f"Caffe2Detectron/COCO/{model}": cls.get_c2_detectron_12_2017_baselines
            for model in cls.C2_DETECTRON_MODELS
        }
        if name not in known:
            raise InputError(f"The catalog has no weights {name!r}.{suggest(name, known)}")
        return known[name](name)

    @classmethod
    def get_c2_imagenet_pretrained(cls, name: str) -> str:
        """The URL of one of Detectron's ImageNet backbones."""
        file = cls.C2_IMAGENET_MODELS[name.removeprefix("ImageNetPretrained/")]
        return f"{cls.S3_C2_DETECTRON_URL}/{file}"

    @classmethod
    def get_c2_detectron_12_2017_baselines(cls, name: str) -> str:
        """The URL of one of Detectron's COCO baselines of December 2017."""
        model = name.removeprefix("Caffe2Detectron/COCO/")
        job, recipe = model.split("/")
        data = "keypoints_" if "keypoint" in recipe else ""
        return (
            f"{cls.S3_C2_DETECTRON_URL}/{job}/12_2017_baselines/{recipe}.yaml."
            f"{cls.C2_DETECTRON_MODELS[model]}/{cls.C2_DETECTRON_SUFFIX.format(data, data)}"
        )
