"""`maskrcnn predict`: find objects in images and videos, and write results and pictures."""

import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from maskrcnn_benchmark.data.formats.saving import MASKS
from maskrcnn_benchmark.data.media.finding import PICTURES, RESULT_FILES, SKIP_MARKER, TRACKS
from maskrcnn_benchmark.data.media.frames import count_frames
from maskrcnn_benchmark.engine.arguments import check_every, check_threshold
from maskrcnn_benchmark.engine.detector import Detector
from maskrcnn_benchmark.engine.predict_job import PredictJob
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.predicting.inputs import Inputs, MediaFile
from maskrcnn_benchmark.predicting.pictures import picture_paths
from maskrcnn_benchmark.predicting.prelabels import Prelabels, refuse_data_set
from maskrcnn_benchmark.predicting.results import LIMIT_REACHED, PREDICTIONS
from maskrcnn_benchmark.predicting.track_table import TrackTable
from maskrcnn_benchmark.predicting.tracked_video import Tracking, refuse_stills
from maskrcnn_benchmark.predicting.tracking import import_trackers
from maskrcnn_benchmark.reporting.console import progress
from maskrcnn_benchmark.reporting.drawing import check_parts
from maskrcnn_benchmark.utils import env  # noqa: F401  (runs a site's start-up code)
from maskrcnn_benchmark.utils.input_paths import NOTHING_TO_PREDICT
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.utils.memory import keep_freed_pages, share_one_heap
from maskrcnn_benchmark.utils.outputs import OutputFolder, files_in

_MOST_NAMED = 5


def _note(message: str) -> None:
    """Print a message to standard error."""
    print(escaped(message), file=sys.stderr, flush=True)


class _Faults:
    """Prints an error for each input that cannot be read, at once, and counts them."""

    count = 0

    def __call__(self, message: object) -> None:
        """Print the message as an error on stderr, and count it."""
        self.count += 1
        print(f"error: {escaped(message)}", file=sys.stderr, flush=True)


def run(arguments: Namespace) -> None:
    """Predict on every input that can be read. If any could not, fail at the end."""
    if arguments.threshold != "auto":
        check_threshold(arguments.threshold)
    check_every(arguments.every)
    check_parts(arguments.draw or ())
    output = Path(arguments.output).expanduser()
    faults = _Faults()
    inputs = Inputs(arguments.inputs, faults, _note, arguments.every)
    sources = inputs.files
    if not sources:
        raise InputError(NOTHING_TO_PREDICT)
    if arguments.every > 1 and not any(source.has_frames for source in sources):
        raise InputError("--every skips frames, but no input is a video or a stack. Leave it out.")
    pictures: Sequence[Path | None] = [None] * len(sources)
    if not arguments.no_pictures:
        pictures = picture_paths(sources, output / PICTURES if arguments.format else output)
    results = [*(output / name for name in RESULT_FILES), *filter(None, pictures)]
    if arguments.track:
        refuse_stills(sources)
        import_trackers()
        results.append(output / TRACKS)

    folder = OutputFolder(output, (source.path for source in sources))
    with folder.claimed():
        labels = Prelabels(folder, arguments.format, inputs) if arguments.format else None
        if labels:
            labels.files_to_replace()
        else:
            refuse_data_set(folder)
        folder.refuse_replacing(results)
        keep_freed_pages()
        share_one_heap()
        detector = Detector.load(
            arguments.checkpoint,
            arguments.opts,
            device=arguments.device,
            runtime=arguments.runtime,
            config_file=arguments.config_file,
        )
        _refuse_needing_masks(arguments, detector)
        threshold = detector.lowest_scores(arguments.threshold)
        classes = detector.wanted_classes(_class_names(arguments.classes, detector))
        _advise_on_scoring(inputs, detector, arguments.threshold)
        if not files_in(output):
            (output / SKIP_MARKER).touch()
        tracking = Tracking(threshold, classes) if arguments.track else None
        job = PredictJob(
            detector,
            threshold,
            folder,
            labels,
            inputs.last_id,
            _note,
            faults,
            parts=arguments.draw,
            classes=classes,
            tracking=tracking,
        )
        started = time.perf_counter()
        _run_job(job, sources, pictures, output / PREDICTIONS)
        seconds = time.perf_counter() - started
        if labels:
            labels.publish(results, _note, faults)
        job.finish()

    if job.cut_images:
        _note(_limit_warning(job, detector))
    summary = f"{job.detections} detection(s) in {job.images} image(s) or frame(s)"
    print(f"{summary}: {escaped(output / PREDICTIONS)}")
    if tracking:
        _report_tracks(job.tracks, tracking, job.detections, output / TRACKS)
    print(f"{job.images / seconds:.3g} image(s) or frame(s) a second, in {seconds:.1f} s")
    if faults.count:
        raise InputError(f"{faults.count} input(s), named above, failed. The rest are done.")


def _class_names(given: str | None, detector: Detector) -> list[str] | None:
    """Split the value of --classes at its commas, unless the whole of it is a class's name."""
    if given is None:
        return None
    if given in detector.class_names:
        return [given]
    return [name.strip() for name in given.split(",")]


def _refuse_needing_masks(arguments: Namespace, detector: Detector) -> None:
    """Refuse a format, or a choice of what to draw, that is empty for a model without masks."""
    if detector.has_masks:
        return
    if arguments.format == MASKS:
        raise InputError(f"{arguments.checkpoint} predicts no masks. Choose another --format.")
    if arguments.draw and set(arguments.draw) <= {"outlines", "fills", "masks"}:
        raise InputError(f"{arguments.checkpoint} predicts no masks. Add boxes to --draw.")


def _run_job(
    job: PredictJob, sources: Sequence[MediaFile], pictures: Sequence[Path | None], results: Path
) -> None:
    """Do the job, and publish its results even if it stops early."""
    if job.kept:
        _note(f"Going on after the {job.kept} image(s) or frame(s) in {results}.")
    total = sum(count_frames(source.path, source.every) for source in sources)
    try:
        with closing(job.steps(sources, pictures)) as steps:
            for _ in progress(steps, "Predicting", total):
                pass
    except BaseException:
        with suppress(OSError):  # The first error is the one to report.
            job.publish(is_complete=False)
        if job.kept:
            _note(
                f"Stopped early. {results} has the first {job.kept} image(s) or frame(s). "
                "The same command goes on from there."
            )
        elif job.has_unfinished_video:
            _note(
                "Stopped early, before any tracks were final. The same command goes on from here."
            )
        raise
    job.publish(is_complete=True)
    if not job.images:
        raise InputError(f"No input could be read, so {results} was not written.")


def _report_tracks(tracks: TrackTable, tracking: Tracking, detections: int, table: Path) -> None:
    """Print how many objects of each class were followed, and what those counts leave out."""
    counts = tracks.counts()
    listed = f" ({_listed(counts)})" if counts else ""
    print(escaped(f"{counts.total()} track(s){listed}: {table}"))
    if tracking.left_out:
        others = _listed(Counter(tracking.left_out.values()))
        _note(f"--classes left out the tracks that were mostly seen as other classes: {others}.")
    if tracks.untracked > detections / 2:
        _note(
            f"{tracks.untracked} of {detections} detections are in no track, so the counts may be "
            "too low. An object must overlap itself from one frame that is read to the next."
        )


def _listed(counts: Counter[str]) -> str:
    """List counts by class, the highest first, as in "3 car, 1 bus"."""
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _limit_warning(job: PredictJob, detector: Detector) -> str:
    """The warning that some images have as many detections as the model can return."""
    names = list(dict.fromkeys(job.cut_images))
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += ", ..."
    return (
        f"{len(job.cut_images)} of {job.images} images fill a limit of the model, so their counts "
        f"may be too low: {listed}. counts.csv marks them as {LIMIT_REACHED}. "
        f"{detector.limits.remedy()}"
    )


def _advise_on_scoring(inputs: Inputs, detector: Detector, threshold: float | str) -> None:
    """Say what would spoil an AP computed from these results, if annotation files are inputs."""
    if inputs.tables and threshold:
        _note(f"--threshold {threshold} leaves out low scores. To compute AP, add --threshold 0.")
    trained = dict(zip(detector.classes.names, detector.classes.ids, strict=True))
    for table in inputs.tables:
        for name, id in zip(table.classes.names, table.classes.ids, strict=True):
            if trained.get(name, id) != id:
                _note(
                    f"{name!r} has the category id {trained[name]} of the training data, but {id} "
                    f"in {table.source}. Match them by name, as `maskrcnn test` does."
                )
                return
