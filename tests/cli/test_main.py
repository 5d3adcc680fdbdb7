import json
import os
import signal
import subprocess
import time

import pytest
from command_line import COMMAND, invoke, run_command, run_json
from typer.testing import CliRunner

import eigenslide
from eigenslide.cli.commands import COMMANDS
from eigenslide.cli.main import _values_from, build_app, flag_of
from eigenslide.core.errors import JobError
from eigenslide.core.settings import fields_of
from eigenslide.pipelines.slides import write_synthetic_slide
from eigenslide.store import FeatureStore

HEAVY = {"torch", "ray", "mlflow", "openvino", "matplotlib", "sklearn"}


@pytest.mark.parametrize(
    ("words", "also_absent"),
    [
        ("--help", {"numpy", "pyarrow", "lance"}),
        ("init", {"lance"}),
        ("encoders", {"lance", "scipy"}),
        ("store list", {"scipy"}),
        ("import tiles.csv --features a", {"scipy"}),
        ("cohort labels.csv --target y", {"lance"}),
    ],
)
def test_a_light_command_loads_no_heavy_library(tmp_path, words, also_absent):
    (tmp_path / "tiles.csv").write_text("patient_id,probability\na,0.5\n")
    (tmp_path / "labels.csv").write_text("patient_id,y\na,0\nb,1\n")
    finished = run_command(*words.split(), cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert finished.returncode == 0
    loaded = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & (HEAVY | also_absent)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_each_command_is_a_python_verb_with_help_for_every_flag(command):
    assert callable(getattr(eigenslide, command.function))
    assert all(info.description for info in fields_of(command.settings).values())
    shown = invoke(*command.name.split(), "--help", cwd=".").output
    assert "--workspace" in shown
    assert "--json" in shown


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_every_switch_stands_alone(command, monkeypatch):
    given = {}
    monkeypatch.setattr(
        "eigenslide.cli.main._run",
        lambda _, flags, as_json: given.update(_values_from(flags, command.settings)),
    )
    fields = fields_of(command.settings)
    switches = [name for name, info in fields.items() if info.annotation in (bool, bool | None)]
    arguments = [flag_of(name) for name in switches]
    for name, info in fields.items():
        if info.is_required():
            arguments += [flag_of(name), "x"] if info.kw_only else ["x"]
    assert CliRunner().invoke(build_app(), [*command.name.split(), *arguments]).exit_code == 0
    assert [name for name, value in given.items() if value is True] == switches


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["embed", "nowhere", "--features", "f", "--encoder", "e"], "nowhere"),
        (["embed", ".", "--tile-px", "big"], "tile_px can't be 'big'"),
        (["run", "absent.yaml"], "no study file"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(tmp_path, arguments, cause):
    finished = invoke(*arguments, "--json", cwd=tmp_path, status=2)
    assert finished.stderr.count("\n") == 1
    assert cause in json.loads(finished.stdout)["error"]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--target b", "--target is given twice, as 'a' and 'b'; give it once"),
        ("--workspace x --workspace y", "--workspace is given twice"),
        ("--report --no-report", "--report is given twice"),
        ("--set C=1 --set C=2", "--set C is given twice, as '1' and '2'; give it once, with comm"),
        ("--factor a=0.1 --factor a=0.2", "--factor a is given twice"),
        ("--target a --no-report --no-report --positive x --positive y", "no table"),
    ],
)
def test_a_repeated_flag_loses_no_value(tmp_path, flags, cause):
    words = f"tune --features f --labels t.csv --model m --target a {flags}".split()
    finished = invoke(*words, cwd=tmp_path, status=2)
    assert cause in finished.stderr


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (KeyboardInterrupt(), 130, "again to resume"),
        (JobError("the cluster failed"), 3, "the cluster failed"),
        (OSError("no space"), 3, "Finished work is kept"),
    ],
)
def test_a_stopped_job_has_a_status_of_its_own(tmp_path, monkeypatch, error, status, said):
    def stop(**_):
        raise error

    monkeypatch.setattr(eigenslide, "store_list", stop)
    assert said in invoke("store", "list", cwd=tmp_path, status=status).stderr


@pytest.mark.slow
def test_ctrl_c_stops_cleanly_and_the_rerun_resumes(tmp_path, tiny_encoder):
    (tmp_path / "slides").mkdir()
    write_synthetic_slide(tmp_path / "slide.svs", seed=0, planted=False)
    for number in range(100):
        (tmp_path / "slides" / f"{number}.svs").symlink_to(tmp_path / "slide.svs")
    (tmp_path / "slides" / "broken.svs").write_bytes(b"II*\0")
    arguments = ["embed", "slides", "--features", "set", "--encoder", tiny_encoder]
    store = FeatureStore(tmp_path / "eigenslide-workspace" / "store")
    process = subprocess.Popen(
        [*COMMAND, *arguments],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    versions = tmp_path / "eigenslide-workspace/store/set.lance/_versions"
    while len(list(versions.glob("*.manifest"))) < 2 and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    said = process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert said.splitlines()[-1] == "eigenslide: interrupted; run the same command again to resume"
    assert "Traceback" not in said
    kept = len(store.open("set").patients())

    long_temp = tmp_path / ("t" * 120)
    long_temp.mkdir()
    one_cpu = {"TMPDIR": str(long_temp), "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    report = run_json(*arguments, cwd=tmp_path, status=1, env=one_cpu)
    assert 0 < kept == report["slides_skipped"] == 100 - report["slides_done"] < 100
    assert [failure["slide_id"] for failure in report["failures"]] == ["broken"]
    assert store.open("set").table().count_rows() == 100 * len(store.open("set").bag("0"))
