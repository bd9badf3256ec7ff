"""Run stages under their time limits, into one log and one JSON file."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from gpu.stages import CHECKOUT, Stage

PASSED, FAILED, TIMED_OUT, NOT_RUN = "passed", "failed", "timed out", "not run"
_SHORTEST_STAGE = 10
"""A stage is not started with fewer seconds left."""


@dataclass
class Runner:
    device: str
    scratch: Path
    environment: dict[str, str]
    log: TextIO
    results_file: Path
    deadline: float
    """When the whole check must end, by `time.monotonic`."""
    results: dict[str, dict[str, Any]] = field(default_factory=dict)

    def run(self, stages: dict[str, Stage]) -> list[str]:
        """Run all, and return those that did not pass. The files are current after each."""
        self.results = {name: {"status": NOT_RUN} for name in stages}
        self._write_results()
        for name, stage in stages.items():
            left = self.deadline - time.monotonic()
            if left >= _SHORTEST_STAGE:
                self._say(f"== {name}\n")
                self.results[name] = self._run_stage(name, stage, min(stage.seconds, left))
                self._write_results()
        for name, result in self.results.items():
            self._say(_one_line(name, result))
        return [name for name, result in self.results.items() if result["status"] != PASSED]

    def _run_stage(self, name: str, stage: Stage, limit: float) -> dict[str, Any]:
        folder = self.scratch / name
        folder.mkdir()
        module, *words = shlex.split(stage.command)
        command = [sys.executable, "-m", f"gpu.{module}", *words]
        command += ["--device", self.device, "--folder", str(folder)]
        started = time.monotonic()
        status = self._execute(command, limit)
        findings = folder / "findings.json"
        found = json.loads(findings.read_bytes()) if findings.exists() else {}
        return {"status": status, "seconds": round(time.monotonic() - started), **found}

    def _execute(self, command: list[str], limit: float) -> str:
        """Run `command`, and end all that it started."""
        process = subprocess.Popen(
            command,
            cwd=CHECKOUT,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        copying = threading.Thread(target=self._copy, args=[process.stdout], daemon=True)
        copying.start()
        try:
            return FAILED if process.wait(limit) else PASSED
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGABRT)  # Python's fault handler prints where it hangs.
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            return TIMED_OUT
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            copying.join(2)

    def _copy(self, output: TextIO) -> None:
        with output:
            for line in output:
                self._say(line)

    def _say(self, text: str) -> None:
        for stream in self.log, sys.stdout:
            stream.write(text)
            stream.flush()

    def _write_results(self) -> None:
        content = {"device": self.device, "stages": self.results}
        self.results_file.write_text(json.dumps(content, indent=2) + "\n")


def _one_line(name: str, result: dict[str, Any]) -> str:
    """A stage's status and its plain numbers."""
    numbers = [f"{key} {value:g}" for key, value in result.items() if type(value) in (int, float)]
    return f"{name:16}{result['status']:11}{', '.join(numbers)}".rstrip() + "\n"
