"""The tests that are marked `gpu`. Each file has its own process, so that a crash spoils only that.

On a CPU they are only collected and skipped, and a test of the stand-in graph runs.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from gpu.findings import Findings, stage_parser
from gpu.stages import CHECKOUT, STAGES

_MOST_WORKERS = 8
_FILE_SECONDS = STAGES["tests"].seconds - 60
_REHEARSAL = ["tests/engine/test_static_step.py", "-k", "test_a_replay_runs_no_python"]


def files_with_gpu_tests() -> list[str]:
    """The files that use the mark, or whose folder's fixtures do. Collecting all would be slow."""
    found = []
    for path in sorted(CHECKOUT.glob("tests/**/test_*.py")):
        sources = [path, *path.parent.glob("conftest.py")]
        if any("mark.gpu" in source.read_text("utf-8") for source in sources):
            found.append(str(path.relative_to(CHECKOUT)))
    return found


def run_pytest(selection: list[str], report: Path) -> dict[str, Any]:
    """Print pytest's output in one piece, and return what passed, was skipped and failed."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += [f"--junit-xml={report}", f"--basetemp={report.with_suffix('')}", *selection]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    with open(report.with_suffix(".log"), "w") as log:
        try:
            done = subprocess.run(
                command, stdout=log, stderr=log, env=environment, timeout=_FILE_SECONDS
            )
            is_sound = done.returncode in (0, 1, 5)  # 1 is a failed test, and 5 an empty selection.
            fault = "" if is_sound else f"pytest ended with {done.returncode}"
        except subprocess.TimeoutExpired:
            fault = f"pytest took over {_FILE_SECONDS} s"
    output = report.with_suffix(".log").read_text(errors="replace")
    print(f"-- {' '.join(selection)}\n{output}", flush=True)

    result: dict[str, Any] = {"passed": 0, "skipped": {}, "failed": [fault] if fault else []}
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
    for case in cases:
        if case.find("failure") is not None or case.find("error") is not None:
            result["failed"].append(case.get("name"))
        elif (skipped := case.find("skipped")) is not None:
            reason = skipped.get("message")
            result["skipped"][reason] = result["skipped"].get(reason, 0) + 1
        else:
            result["passed"] += 1
    return result


def main() -> None:
    arguments = stage_parser(__doc__).parse_args()
    findings = Findings(arguments.folder)
    files = files_with_gpu_tests()
    if arguments.device == "cuda":
        selections = {file: [file, "-m", "gpu"] for file in files}
    else:
        selections = {"collection": [*files, "-m", "gpu"], "stand-in": _REHEARSAL}
    results = {}
    with ThreadPoolExecutor(min(_MOST_WORKERS, os.cpu_count() or 1)) as pool:
        names = {
            pool.submit(run_pytest, selection, arguments.folder / f"{number}.xml"): name
            for number, (name, selection) in enumerate(selections.items())
        }
        for future in as_completed(names):
            name = names[future]
            result = results[name] = future.result()
            findings.expect(not result["failed"], f"{name}: {', '.join(result['failed'][:5])}")
            findings.add(
                passed=sum(one["passed"] for one in results.values()),
                skipped=sum(sum(one["skipped"].values()) for one in results.values()),
                failed=sum(len(one["failed"]) for one in results.values()),
                files=results,
            )
    findings.expect(any(result["passed"] for result in results.values()), "No test ran.")
    findings.end()


if __name__ == "__main__":
    main()
