"""Read an MLPerf log, and ask the official checker about it."""

import json
import subprocess
import sys

from maskrcnn_benchmark.engine.hooks import mlperf_timing


def events(folder):
    lines = (folder / "mlperf.log").read_text().splitlines()
    return [json.loads(line.removeprefix(":::MLLOG ")) for line in lines]


def objections(folder, entries, benchmark):
    log = folder / "checked.log"
    log.write_text("".join(f":::MLLOG {json.dumps(entry)}\n" for entry in entries))
    flags = ["--usage", "training", "--ruleset", mlperf_timing.RULESETS[benchmark], "--werror"]
    command = [sys.executable, "-m", "mlperf_logging.compliance_checker", *flags, log]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode else ""
