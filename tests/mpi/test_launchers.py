"""Launchers that MPICH cannot talk to, imitated by their variables. tests/launcher.rs has the other cases."""

import subprocess

import pytest

from harness import built

pytestmark = pytest.mark.tcp


def step(tasks, task):
    return {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_PROCID": str(task)}


def test_the_tasks_of_plain_srun_warn_once():
    command = [built("programs/settings"), "show"]
    tasks = [
        subprocess.run(command, env=step(3, task), capture_output=True, text=True, check=True, timeout=60)
        for task in range(3)
    ]
    [warning] = "".join(task.stderr for task in tasks).splitlines()
    assert "warn: srun started 3 tasks" in warning and "--mpi=pmi2" in warning


def test_a_world_of_every_task_and_its_smaller_children_are_quiet(mpi):
    assert mpi.run("programs/dynamic", "three_groups", env=step(2, 0)).log("warn") == []
