"""The names of the files in the folder of a run or of a test. No other module spells them.

`weights.run_folder.RunFolder` gives their paths. Packages below `weights` take the names from here.
"""

import re

CONFIG = "config.yml"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
LOG = "log.txt"
LABELS = "labels.json"
DATA_RECORD = "data_record.json"
REPORT = "report.html"
LABEL_ERRORS = "label_errors.csv"
LOCK = ".lock"
INFERENCE = "inference"
"""The folder that has a folder of result files for each test set."""
RECORDS = (CONFIG, LABELS, METRICS, SUMMARY, REPORT, DATA_RECORD, LABEL_ERRORS, INFERENCE)
"""What a new run or test in the same folder would replace, besides checkpoints."""

LAST_CHECKPOINT = "last_checkpoint"
"""A text file with the path of the checkpoint that a run resumes from."""
BEST = "model_best"
FINAL = "model_final"
"""Checkpoints are named without their suffix, as `Checkpointer.save` takes them."""
ANY_CHECKPOINT = "model_*.pth"
"""The glob pattern that matches every checkpoint of a run."""

# The files in a test set's folder under INFERENCE.
BOXES = "bbox.json"
MASKS = "segm.json"
KEYPOINTS = "keypoints.json"
ROTATED_BOXES = "obb.json"
CATEGORIES = "categories.json"
"""The names of the category ids in the result files beside it."""
CUT_IMAGES = "cut_images.json"
"""The images whose detections filled a limit of the model. It exists only if there are any."""
TEST_RESULTS = "results.json"
"""The scores of `maskrcnn test`, and the weights that they belong to."""
PREDICTIONS = "predictions.pth"
COCO_SCORES = "coco_results.pth"
PROPOSAL_SCORES = "box_proposals.pth"
VOC_SCORES = "result.txt"
CITYSCAPES_SCORES = "evaluationResults"
"""A folder, as Cityscapes' own scripts write it."""
BEST_RESULTS = "best"
"""The folder with the best model's copies of the DETECTION_FILES."""
DETECTION_FILES = (BOXES, MASKS, KEYPOINTS, ROTATED_BOXES, CATEGORIES, CUT_IMAGES)
RESULT_FILES = (*DETECTION_FILES, TEST_RESULTS, PREDICTIONS, COCO_SCORES, VOC_SCORES)

_NUMBERED = re.compile(r"model_(\d+)")


def checkpoint_file(name: str) -> str:
    """The file name of the checkpoint that is called `name`, such as BEST."""
    return f"{name}.pth"


def numbered(iteration: int) -> str:
    """The name of the checkpoint that is saved after this step."""
    return f"model_{iteration:07d}"


def iteration_of(name: str) -> int | None:
    """The step in the name of a numbered checkpoint, or None for any other name."""
    match = _NUMBERED.fullmatch(name)
    return int(match[1]) if match else None


def detections_file(task: str) -> str:
    """The name of the file with a task's detections in COCO's form, such as BOXES for `bbox`."""
    return f"{task}.json"


def trace_file(rank: int) -> str:
    """The name of the file with a rank's profiler trace."""
    return f"trace_rank{rank}.json"
