"""What goes wrong in other detection frameworks with ranks, precision, scoring and resources.

Run as a script, this file is one of the two ranks.
"""

import json
import resource
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from commands import launch
from PIL import Image
from tiny import tiny_config, tiny_data
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from maskrcnn_benchmark.cli.arguments import parse
from maskrcnn_benchmark.data.datasets import COCODataset
from maskrcnn_benchmark.data.loading.dataset_batches import DatasetBatches
from maskrcnn_benchmark.engine.distributed import parallelise
from maskrcnn_benchmark.engine.evaluator import build_evaluator
from maskrcnn_benchmark.engine.steps.build import _shape_obstacle
from maskrcnn_benchmark.evaluation.scoring import evaluate
from maskrcnn_benchmark.layers import matching, nms, smooth_l1_loss
from maskrcnn_benchmark.layers.nms import batched_nms
from maskrcnn_benchmark.layers.norm import CpuSyncBatchNorm, Norm
from maskrcnn_benchmark.modeling.box_coder import BoxCoder
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import to_image_list
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask

CPU = torch.device("cpu")
MASK = "e2e_mask_rcnn_R_18_FPN_1x"
FBNET = {"MODEL.FBNET.SCALE_FACTOR": 0.25, "MODEL.FBNET.WIDTH_DIVISOR": 4}
WITH_KEYPOINTS = {
    "MODEL.KEYPOINT_ON": True,
    "MODEL.ROI_KEYPOINT_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": False,
    "MODEL.ROI_KEYPOINT_HEAD.RESOLUTION": 56,
}
NORMED = ("RESNETS", "FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD", "ROI_KEYPOINT_HEAD")
SYNC = {f"MODEL.{part}.NORM": "SyncBN" for part in NORMED}
SYNC["MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR"] = "FPNXconv1fcFeatureExtractor"
MODELS = {
    "fpn": (MASK, WITH_KEYPOINTS),
    "c4": ("e2e_mask_rcnn_R_50_C4_1x", {}),
    "rpn": ("rpn_R_50_FPN_1x", {}),
    "retinanet": ("retinanet/retinanet_R-50-FPN_1x", {}),
    "deformable": ("dcn/e2e_mask_rcnn_mdconv_R_50_FPN_1x", {}),
    "sync": (MASK, WITH_KEYPOINTS | SYNC),
    "sync_fbnet": ("e2e_mask_rcnn_fbnet", FBNET | {"MODEL.FBNET.BN_TYPE": "syncbn"}),
}
ANY_SCORE = {
    "MODEL.RPN.POST_NMS_TOP_N_TEST": 10,
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.0,
    "MODEL.RETINANET.INFERENCE_TH": 0.0,
}
NO_PROPOSALS = {"MODEL.RPN.MIN_SIZE": 1000, "MODEL.RETINANET.INFERENCE_TH": 0.99}


def build(kind, settings=None):
    name, own = MODELS[kind]
    cfg = tiny_config(name, ANY_SCORE | own | (settings or {}))
    torch.manual_seed(0)
    return cfg, build_detection_model(cfg)


def objects(count, side=64):
    start = (side - 34) * torch.rand(count, 2)
    boxes = torch.cat([start, start + 20 + 12 * torch.rand(count, 2)], 1)
    target = BoxList(boxes, (side, side))
    target.add_field("labels", torch.randint(1, 5, (count,)))
    triangles = boxes[:, None, [0, 1, 2, 1, 2, 3]].tolist()
    target.add_field("masks", SegmentationMask(triangles, target.size, "poly"))
    points = torch.cat([start + 10, torch.ones(count, 1)], 1)[:, None].repeat(1, 17, 1)
    target.add_field("keypoints", PersonKeypoints(points, target.size))
    return target


def batch(count, side=64):
    return to_image_list([torch.randn(3, side, side)], 32), [objects(count, side)]


# Ranks

SPLITS = [(3, 2), (5, 0), (0, 0), (1, 4)]
"""The RoIs of each rank, step by step."""


def through_norms(kind, rank=None):
    """Outputs, gradients and state after each step, of one rank or of the whole batch."""
    torch.manual_seed(0)
    norm = Norm(kind, on_cpu=True)
    net = nn.Sequential(nn.Conv2d(3, 4, 1), norm(4), nn.Tanh(), nn.Conv2d(4, 4, 1), norm(4))
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    model, steps = net if rank is None else parallelise(net, CPU), []
    for split in SPLITS:
        x, weights = torch.randn(sum(split), 3, 2, 2) + 3, torch.randn(sum(split), 4, 2, 2)
        if rank is not None:
            x, weights = x.split(split)[rank], weights.split(split)[rank]
        net.zero_grad()
        y = model(x.requires_grad_())
        (y * weights).sum().backward()
        ranks = 1 if rank is None else 2  # DDP takes the mean of their gradients.
        common = {name: ranks * p.grad for name, p in net.named_parameters()}
        common |= {name: buffer.clone() for name, buffer in net.named_buffers()}
        steps.append((y.detach(), x.grad, common))
    return steps


def uneven_steps(kind, rank, settings=None):
    """Each rank in turn has no objects. Gives the losses' names, the gradients and the state."""
    _, net = build(kind, settings)
    model, names = parallelise(net, CPU), []
    torch.manual_seed(rank)
    for empty in range(2):
        net.zero_grad()
        losses = model(*batch(0 if rank == empty else 3))
        sum(losses.values()).backward()
        names.append(list(losses))
    gradients = {name: p.grad for name, p in net.named_parameters() if p.requires_grad}
    return names, gradients, net.state_dict()


def detections(folder, images_per_batch, distributed):
    test = str(folder / "annotations/instances_val.json")
    settings = {"DATASETS.TEST": (test,), "TEST.IMS_PER_BATCH": images_per_batch}
    cfg, model = build("fpn", settings | {"MODEL.KEYPOINT_ON": False, "OUTPUT_DIR": ""})
    evaluator = build_evaluator(cfg, model, CPU, distributed)
    (share,) = evaluator.detect(model)
    found = {i: (boxes.bbox, boxes.extra_fields) for i, boxes in share.predictions.items()}
    return found, evaluator.score([share]), max(map(len, evaluator.sets[0].loader.batches))


def run_rank(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    found = {kind: uneven_steps(kind, rank) for kind in MODELS}
    found["sync_without_rois"] = uneven_steps("sync", rank, NO_PROPOSALS)
    found["norms"] = through_norms("SyncBN", rank)
    found["detections"] = detections(folder, 8, True)
    settings = {"MODEL.FPN.NORM": "SyncBN", "MODEL.ROI_HEADS.PADDING": "keep"}
    found["obstacle"] = _shape_obstacle(build("fpn", settings)[1], CPU, None)
    torch.save(found, folder / f"{rank}.pth")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What two ranks found, and the folder of their 21 test images of five widths."""
    folder = tmp_path_factory.mktemp("ranks")
    tiny_data(folder, train=1, val=21)
    path = folder / "annotations/instances_val.json"
    content = json.loads(path.read_text())
    for number, entry in enumerate(content["images"]):
        entry["width"] += 20 * (number % 5)
        file = next(folder.glob(f"val*/{entry['file_name']}"))
        Image.open(file).crop((0, 0, entry["width"], entry["height"])).save(file)
    path.write_text(json.dumps(content))
    launch(__file__, folder)
    return *(torch.load(folder / f"{rank}.pth") for rank in range(2)), folder


@pytest.mark.slow
def test_sync_bn_on_two_ranks_equals_batch_norm_on_the_whole_batch(ranks):
    steps = zip(ranks[0]["norms"], ranks[1]["norms"], through_norms("BN"), strict=True)
    for first, second, whole in steps:
        joined = [torch.cat(pair) for pair in zip(first[:2], second[:2])]
        torch.testing.assert_close([*joined, first[2]], list(whole), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(first[2], second[2], rtol=0, atol=0)


@pytest.mark.slow
def test_sync_bn_is_torchs_own_for_a_gpu_and_has_the_same_state():
    on_cpu, on_gpu = (build("sync", {"MODEL.DEVICE": name})[1] for name in ("cpu", "cuda"))
    on_gpu.load_state_dict(on_cpu.state_dict())
    for model, kind in ((on_cpu, CpuSyncBatchNorm), (on_gpu, nn.SyncBatchNorm)):
        for part in (model.backbone.body, model.backbone.fpn, *model.roi_heads.values()):
            assert kind in map(type, part.modules())


@pytest.mark.slow
def test_sync_bn_on_several_ranks_rules_out_the_static_step(ranks):
    assert "SyncBN" in ranks[0]["obstacle"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*MODELS, "sync_without_rois"])
def test_a_rank_without_objects_stays_in_step(ranks, kind):
    (names, *tensors), (other_names, *other_tensors) = ranks[0][kind], ranks[1][kind]
    assert names == other_names and names[0] == names[1]
    torch.testing.assert_close(tensors, other_tensors, rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in tree_leaves(tensors))


@pytest.mark.slow
def test_detections_depend_on_neither_ranks_nor_batches(ranks):
    (first, scores, most), (second, *_) = ranks[0]["detections"], ranks[1]["detections"]
    assert sorted([*first, *second]) == list(range(21)) and most > 1
    alone, own_scores, _ = detections(ranks[2], 1, False)
    assert all(len(boxes) for boxes, _ in alone.values())
    torch.testing.assert_close(first | second, alone, rtol=1e-4, atol=1e-3)
    assert scores == own_scores


@pytest.mark.parametrize("flag", [[], ["--local-rank=1"], ["--local_rank=1"]])
@pytest.mark.parametrize("command", ["train", "test"])
def test_every_launcher_can_name_the_local_rank(command, flag, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0" if flag else "1")
    assert parse([*flag, command]).local_rank == parse([command, *flag]).local_rank == 1


# Half precision


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_half_precision_boxes_do_not_overflow(dtype):
    boxes = (torch.tensor([0, 0, 1200, 800]) + torch.arange(37)[:, None]).to(dtype)
    with torch.autocast("cpu", dtype):
        assert nms(boxes, torch.linspace(1, 0, 37).to(dtype), 0.5).tolist() == [0]
        labels = torch.arange(1200).repeat(2)[None]
        kept = batched_nms(boxes[0].expand(1, 2400, 4), labels >= 0, labels, 0.5, 1.0, 2400)
    assert kept[0].tolist() == [True] * 1200 + [False] * 1200
    coder, others = BoxCoder((10, 10, 5, 5)), boxes.flip(0)
    codes = coder.encode(boxes, others)
    assert torch.equal(codes, coder.encode(boxes.float(), others.float()))
    assert coder.decode(torch.full_like(boxes, 100), boxes).isfinite().all()
    assert smooth_l1_loss(boxes, 0 * boxes, 0, size_average=False) == boxes.float().sum()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", MODELS)
def test_every_model_detects_in_half_precision(kind, dtype):
    model = build(kind)[1].eval()
    with torch.no_grad(), torch.autocast("cpu", dtype):
        (found,) = model(batch(0)[0])
    fields = [getattr(value, "keypoints", value) for value in found.extra_fields.values()]
    for values in (found.bbox, *fields):
        assert len(values) and values.isfinite().all()
        assert values.dtype in (torch.float32, torch.int64)


# Evaluation


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_without_proposals_scores_are_zero_and_training_goes_on(kind, shapes, tmp_path):
    settings = NO_PROPOSALS | shapes | {"OUTPUT_DIR": str(tmp_path), "MODEL.KEYPOINT_ON": False}
    cfg, model = build(kind, settings)
    results = build_evaluator(cfg, model, CPU, False)(model)["val"]
    assert {metrics.get("AP", metrics.get("AR@100")) for metrics in results.values()} == {0}
    model = build(kind, NO_PROPOSALS)[1]
    sum(model(*batch(0)).values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    (found,) = model.eval()(batch(0)[0])
    assert found.bbox.shape == (0, 4)


def one_square(folder):
    """A data set with no `info` and no `licenses`, and a prediction of its square."""
    square = {"bbox": [8, 8, 32, 32], "area": 1024, "segmentation": [[8, 8, 40, 8, 40, 40, 8, 40]]}
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 64, "height": 64}],
        "categories": [{"id": 1, "name": "square"}],
        "annotations": [{"id": 7, "image_id": 1, "category_id": 1} | square],
    }
    Image.new("RGB", (64, 64)).save(folder / "a.png")
    (folder / "a.json").write_text(json.dumps(content))
    found = BoxList([[8, 8, 32, 32]], (64, 64), "xywh")
    found.add_field("labels", torch.tensor([1]))
    found.add_field("scores", torch.ones(1))
    found.add_field("mask", torch.ones(1, 1, 28, 28))
    return COCODataset(folder / "a.json", folder, False), [found]


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
def test_info_and_licenses_are_optional(tmp_path, scorer):
    inputs = one_square(tmp_path)
    summary, _ = evaluate(*inputs, None, iou_types=("bbox", "segm"), scorer=scorer)
    assert [metrics["AP75"] for metrics in summary.results.values()] == pytest.approx([1, 1])


# Resources


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fpn", "retinanet"])
def test_a_crowded_image_needs_no_table_of_boxes_by_anchors(kind):
    model, inputs, anchors = build(kind)[1], batch(600, 256), 3 * 64 * 64
    with LargestTensor() as largest:
        assert sum(model(*inputs).values()).isfinite()
    assert anchors < largest.size < 600 * anchors / 10


def test_the_fallback_matches_one_box_at_a_time():
    candidates, truth = objects(2000).bbox, objects(500).bbox[None]
    with LargestTensor() as largest:
        matching.KERNEL.twin(candidates, truth, torch.tensor([500]), (0.3, 0.7, True, 1.0))
    assert largest.size == candidates.numel()


class ManyPolygons:
    def __getitem__(self, index):
        return torch.rand(3, 64, 64), objects(300), index


@pytest.mark.parametrize("free", [2**26, 2**34])
def test_workers_need_few_open_files_and_no_shared_memory(free, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    requests = [[(index, (index,))] for index in range(3)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        loaded = list(DatasetBatches(ManyPolygons(), 32, 1)(requests))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    def contents(images, targets, indices):
        polygons = [instance.polygons for instance in targets[0].get_field("masks").instances]
        return images.tensors, targets[0].bbox, polygons, indices

    expected = DatasetBatches(ManyPolygons(), 32, 0)(requests)
    for found, wanted in zip(loaded, expected, strict=True):
        torch.testing.assert_close(contents(*found), contents(*wanted), rtol=0, atol=0)
        assert found[0].tensors.is_shared() == (free > 2**26 and sys.platform == "linux")


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
