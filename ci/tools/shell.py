"""Runs shell code beside the commands in ci/."""

from pathlib import Path

from .processes import helper

CI = Path(__file__).resolve().parent.parent


def shell(script: str, *arguments: str | Path) -> str:
    """Runs a script that may use ci/lib.sh, and returns its output. It reports its own failure."""
    with helper(["bash", "-c", f'source "$1" && shift; {script}', "ci", CI / "lib.sh", *arguments]) as bash:
        output = bash.communicate()[0]
    if bash.returncode != 0:
        raise SystemExit(bash.returncode)
    return output
