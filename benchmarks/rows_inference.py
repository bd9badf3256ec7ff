"""The table's rows on inference."""

from dataclasses import replace

import numpy as np
import pycocotools.mask
import torch
import torchvision
import workloads
from step import OURS, TUNED
from timing import COCO, CPU, Rows, race, versus

from maskrcnn_benchmark.data.media.images import read_image
from maskrcnn_benchmark.evaluation.detections import to_detections
from maskrcnn_benchmark.predicting.predictor import Predictor
from maskrcnn_benchmark.structures.box_batch import Rois
from maskrcnn_benchmark.utils.devices import autocast

_CANDIDATES = 1000


def _files(count: int) -> list:
    return sorted((COCO / "val2017").glob("*.jpg"))[:count]


@torch.no_grad()
def file_to_masks() -> Rows:
    """The score threshold lets a thousand candidates through, about as a trained model's does."""
    cfg = workloads.configure("maskrcnn", COCO, CPU, ["MODEL.ROI_HEADS.SCORE_THRESH", 0])
    peer, files = workloads.peer(cfg).eval(), _files(2)
    predict = Predictor(cfg, workloads.ours(cfg, peer))
    box, thresholds = predict.model.roi_heads.box, []
    for file in files:
        with autocast(CPU, predict.dtype):
            features = predict.model.features(batch := predict.prepare(read_image(file)))
            found = box.candidates(features, Rois.of(predict.model.rpn(batch, features)[0]))
        thresholds.append(found.fields["scores"].topk(_CANDIDATES).values[-1].item())
    workloads.tune(peer)

    def ours() -> None:
        for file, threshold in zip(files, thresholds):
            box.rules = replace(box.rules, min_score=threshold)
            found = predict(read_image(file))
            assert len(to_detections(found, found.size, True).masks) >= 100

    def theirs() -> None:
        for file, threshold in zip(files, thresholds):
            peer.roi_heads.score_thresh = threshold
            with autocast(CPU, predict.dtype):
                (found,) = peer([torchvision.io.decode_image(file, "RGB") / 255])
            masks = (found["masks"][:, 0] > 0.5).permute(1, 2, 0).numpy()
            assert len(pycocotools.mask.encode(np.asfortranarray(masks, np.uint8))) == 100

    times = race({OURS: ours, TUNED: theirs}, 2)
    return [("Inference on two files, to 100 RLE masks each", versus(times, TUNED))]


@torch.no_grad()
def retinanet_decoding() -> Rows:
    settings = ["INPUT.FIXED_SIZE", [800, 800], "MODEL.RETINANET.INFERENCE_TH", 0]
    cfg = workloads.configure("retinanet", COCO, CPU, settings)
    predict = Predictor(cfg, workloads.ours(cfg, workloads.peer(cfg)))
    model, batch = predict.model, predict.prepare(read_image(_files(1)[0]))

    def forward() -> tuple:
        with autocast(CPU, predict.dtype):
            return model.rpn.predict(batch, model.features(batch))

    levels = forward()

    def decode() -> list:
        return model.rpn.rules.suppressor(model.rpn.decode(levels, batch.sizes)).boxlists()

    times = race({"forward": forward, "decode": decode}, 3)
    found = f"{times['decode'] / times['forward']:.1%} of the forward pass"
    return [("RetinaNet post-processing, 264 classes, 800x800, all scores pass", found)]
