"""Runs commands other than MPI jobs."""

import os
import subprocess

from harness import ROOT


def attempt(*words, timeout=120, **env):
    words = [str(word) for word in words]
    env = os.environ | {name: str(value) for name, value in env.items()}
    return subprocess.run(words, env=env, capture_output=True, text=True, timeout=timeout)


def output_of(*words, **env):
    done = attempt(*words, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_ci_library(function, *arguments, **env):
    """What a function of ci/lib.sh prints."""
    return output_of("bash", "-c", 'source "$0"; "$@"', ROOT / "ci/lib.sh", function, *arguments, **env)
