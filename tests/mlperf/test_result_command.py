import json
import subprocess
import sys

import pytest
from commands import CHECKOUT, ENVIRONMENT, free_port
from tiny import THIN, tiny_data, words

from maskrcnn_benchmark.cli import main
from maskrcnn_benchmark.cli.arguments import parse
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.mlperf import result as mlperf_result
from maskrcnn_benchmark.mlperf.result import Run, read_run, time_to_train, verdict
from maskrcnn_benchmark.mlperf.retinanet_flags import translate


def runs(*seconds):
    """Negative seconds stand for an aborted run."""
    return [Run(seed, time > 0, 1, abs(time)) for seed, time in enumerate(seconds)]


def test_the_fastest_and_the_slowest_run_are_left_out():
    assert time_to_train(runs(900, 60, 120, 10, 180)) == 120
    assert verdict(runs(900, 60, 120, 10, 180)).startswith("Time to train: 2.000 minutes")


def test_an_aborted_run_is_the_slowest_however_short():
    assert time_to_train(runs(-1, 60, 120, 10, 180)) == 120


@pytest.mark.parametrize("seconds", [(-1, -2, 3, 4, 5), (1, 2), (1, 2, 3), (-1,)])
def test_too_few_good_runs_are_no_result(seconds):
    assert verdict(runs(*seconds)).startswith("No valid result")


@pytest.mark.parametrize("ruleset", ["3.1.0", "5.1.0"])
def test_the_system_checker_is_heard(ruleset, tmp_path):
    system, file = mlperf_result.describe_system("A", "B", "open", "cloud", 1, 0), tmp_path / "s"
    file.write_text(json.dumps(system))
    assert not mlperf_result.system_objections(file, ruleset, tmp_path / "log")
    del system["cooling"]
    file.write_text(json.dumps(system))
    assert "cooling" in mlperf_result.system_objections(file, ruleset, tmp_path / "log")


def test_a_users_system_file(tmp_path):
    file = tmp_path / "system.json"
    file.write_bytes('\ufeff{"cooling": "Kühler",\r\n"accelerators_per_node": 8}'.encode())
    assert mlperf_result.read_system(file) == {"cooling": "Kühler", "accelerators_per_node": "8"}
    for content in b"", b"[]", b'{"cooling": ', "{}".encode("utf-16"):
        file.write_bytes(content)
        with pytest.raises(InputError, match=r"system\.json is not a system description"):
            mlperf_result.read_system(file)


@pytest.mark.slow
def test_a_missing_extra_is_named(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "mlperf_logging", None)
    with pytest.raises(SystemExit, match="2"):
        main(["mlperf", "--config-file", "mlperf/retinanet", "--output", str(tmp_path)])
    assert 'pip install ".[mlperf]"' in capsys.readouterr().err


@pytest.mark.slow
def test_runs_on_two_nodes_are_checked_and_not_repeated(tmp_path, capsys):
    settings = THIN | tiny_data(tmp_path / "data", 4, 2)
    settings |= {"MLPERF.DIVISION": "open", "MLPERF.PLATFORM": "Two boxes", "DTYPE": "float32"}
    settings |= {"SOLVER.MAX_EPOCHS": 1, "MODEL.RESNETS.NUM_GROUPS": 1}
    settings |= {"INPUT.FIXED_SIZE": (64, 64), "INPUT.PIXEL_STD": [1.0, 1.0, 1.0]}
    output = tmp_path / "node0"
    work = output / "runs/Two_boxes/retinanet"
    (work / "run_0_seed_0_attempt_1").mkdir(parents=True)

    def on_nodes(*flags):
        command = [sys.executable, "-m", "maskrcnn_benchmark", "mlperf", "--runs=2", "--nnodes=2"]
        command += ["--config-file=mlperf/retinanet", "--master-addr=127.0.0.1"]
        command += [f"--master-port={free_port()}", *words(settings), *flags]
        options = {"cwd": CHECKOUT, "env": ENVIRONMENT, "text": True}
        other = [*command, "--node-rank=1", f"--output={tmp_path / 'node1'}"]
        with subprocess.Popen(other, **options) as follower:
            done = subprocess.run([*command, f"--output={output}"], capture_output=True, **options)
            try:
                assert follower.wait(20) == 0, done.stderr
            finally:
                follower.terminate()
        return done

    done = on_nodes()
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    logs = sorted(output.glob("results/Two_boxes/retinanet/result_*.txt"))
    assert [read_run(log).seed for log in logs] == [0, 1]
    assert logs[0].read_bytes() == (work / "run_0_seed_0_attempt_2/mlperf.log").read_bytes()
    assert done.stdout.count("passes ruleset 5.1.0") == 3
    assert "No valid result: 2 of 2 runs missed the target" in done.stdout
    spent = json.loads((work / "run_1_seed_1_attempt_1/summary.json").read_text())["seconds"]
    assert done.stdout.splitlines()[-3].split()[6] == f"{spent['step']:.1f}"
    system = json.loads((output / "systems/Two_boxes.json").read_text())
    assert (system["number_of_nodes"], system["cooling"]) == ("2", "FILL IN")

    lines = logs[1].read_text().splitlines(keepends=True)
    logs[1].write_text("".join(line for line in lines if "train_samples" not in line))
    done = on_nodes()
    assert done.returncode == 1
    assert "object to result_1.txt;" in done.stderr
    assert len(list(work.glob("run_*"))) == 3

    flags = "--config-file=mlperf/retinanet", f"--output={output}"
    with pytest.raises(SystemExit, match="2"):
        main(["mlperf", *flags, *words(settings | {"SOLVER.BASE_LR": 0.5})])
    assert "made with SOLVER.BASE_LR 0.001" in capsys.readouterr().err


def test_the_flags_of_the_retinanet_reference(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    flags = "--batch-size 32 --lr 8.5e-5 --epochs 6 --image-size 640 480 --no-amp --seed 0"
    flags += " --backbone resnext50_32x4d --data-path /oi --target-map 0.3 --warmup-epochs 0"
    arguments = parse(translate([*flags.split(), "SOLVER.LOG_PERIOD", "7"]))
    cfg = load_config(arguments.config_file, arguments.opts)
    assert (cfg.SOLVER.IMS_PER_BATCH, cfg.TEST.IMS_PER_BATCH) == (256, 256)
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_EPOCHS, cfg.SOLVER.WARMUP_EPOCHS) == (8.5e-5, 6, 0)
    assert (tuple(cfg.INPUT.FIXED_SIZE), cfg.DTYPE, cfg.SEED) == ((640, 480), "float32", 0)
    assert (cfg.MLPERF.MIN_BBOX_MAP, cfg.SOLVER.LOG_PERIOD) == (0.3, 7)
    assert (cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT, cfg.SOLVER.WARMUP_ITERS) == (2, 0)
    assert list(cfg.DATASETS.TEST) == ["/oi/validation/labels/openimages-mlperf.json"]


def test_resume_names_a_runs_newest_checkpoint(tmp_path, capsys):
    (tmp_path / "last_checkpoint").write_text("model_0000002.pth")
    older, newest = (f"--resume={tmp_path}/model_000000{step}.pth" for step in (1, 2))
    arguments = parse(translate([newest]))
    assert str(tmp_path) == load_config(arguments.config_file, arguments.opts).OUTPUT_DIR
    assert parse(translate([older, "--test-only"])).ckpt.endswith("model_0000001.pth")
    with pytest.raises(SystemExit):
        translate([older])
    assert "give it as MODEL.WEIGHT" in capsys.readouterr().err
