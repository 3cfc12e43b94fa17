"""The launcher and the entrypoint, against stand-ins that record how they are called."""

import os
import shutil
import subprocess

import pytest

from tests.helpers.paths import ROOT

DOCKER = ROOT / "docker"


def stand_in(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def call(script, *arguments, **environment):
    return subprocess.run([script, *arguments], env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture
def finn_root(tmp_path):
    stand_in(tmp_path / "finn" / "run-docker.sh", 'printf "%s\\n" "$FINN_DOCKER_EXTRA" "$@"; exit 7')
    return str(tmp_path / "finn")


def test_the_launcher_mounts_the_package_and_passes_everything_on(finn_root, tmp_path):
    scripts = shutil.copytree(DOCKER, tmp_path / "checkout" / "docker")
    done = call(
        scripts / "run-finn.sh", "build_custom", "/$HOME a;b", FINN_ROOT=finn_root, FINN_DOCKER_EXTRA="--gpus all"
    )
    extra = f"--gpus all -v {scripts.parent}:/opt/qonnx_ext:ro --entrypoint /opt/qonnx_ext/docker/entrypoint.sh "
    assert (done.returncode, done.stdout.splitlines()) == (7, [extra, "build_custom", "/$HOME a;b"])


@pytest.mark.parametrize("command", ["build_dataflow", "build_custom"])
def test_relative_folders_are_those_of_the_caller(tmp_path, monkeypatch, command):
    stand_in(tmp_path / "finn" / "run-docker.sh", 'printf "%s\\n" "$FINN_HOST_BUILD_DIR" "$@"')
    monkeypatch.chdir(tmp_path)
    done = call(DOCKER / "run-finn.sh", command, "my net", "flow", FINN_ROOT="finn", FINN_HOST_BUILD_DIR="tmp")
    assert done.stdout.splitlines() == [f"{tmp_path}/tmp", command, f"{tmp_path}/my net", "flow"]


def test_the_launcher_refuses_what_cannot_work(finn_root, tmp_path):
    spaced = shutil.copytree(DOCKER, tmp_path / "my files" / "docker")
    for done, cause in (
        (call(DOCKER / "run-finn.sh", FINN_ROOT=""), "FINN_ROOT"),
        (call(spaced / "run-finn.sh", FINN_ROOT=finn_root), "space"),
    ):
        assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


@pytest.mark.parametrize(
    ("command", "ran"), [(["echo", "hello"], "hello"), (["build_dataflow", "dir"], "qonnx-ext build dir")]
)
def test_the_entrypoint_installs_after_finns_own_and_then_runs_the_command(tmp_path, command, ran):
    shutil.copy(DOCKER / "entrypoint.sh", tmp_path)
    stand_in(tmp_path / "finn_entrypoint.sh", 'echo finn; exec "$@"')
    stand_in(tmp_path / "install.sh", 'echo install "$@"')
    stand_in(tmp_path / "qonnx-ext", 'echo qonnx-ext "$@"')
    done = call(tmp_path / "entrypoint.sh", *command, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.stdout.splitlines() == ["finn", "install --user", ran]
