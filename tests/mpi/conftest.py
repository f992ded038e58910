"""Real MPI jobs on ferry. One run serves one transport:

make -C tests/mpi
/usr/bin/python3 -m pytest tests/mpi --transport tcp
ci/guest /usr/bin/python3 -m pytest tests/mpi --transport verbs
"""

import os

import pytest

pytest.register_assert_rewrite("commands", "harness", "open_mpi")

from harness import Launcher  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--transport",
        choices=["tcp", "verbs", "mpich"],
        default="tcp",
        help="ferry's transport; `mpich` runs the portable tests on MPICH's own netmod, as a control",
    )
    parser.addoption(
        "--card",
        default=os.environ.get("FERRY_CARD"),
        help="run every job under the stand-in for this card; by default that of ci/guest --card",
    )
    parser.addoption("--heavy", action="store_true", help="also run the tests marked heavy")


def pytest_collection_modifyitems(config, items):
    transport = config.getoption("transport")

    def applies(item):
        marks = {mark.name for mark in item.iter_markers()}
        if "heavy" in marks and not config.getoption("heavy"):
            return False
        if transport == "mpich":
            return "portable" in marks
        return marks & {"tcp", "verbs"} <= {transport}

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def transport(request):
    return request.config.getoption("transport")


@pytest.fixture
def mpi(transport, tmp_path, request):
    """Starts jobs in the test's own folder, and ends those that the test leaves behind."""
    launcher = Launcher(transport, tmp_path, request.config.getoption("card"))
    yield launcher
    for job in launcher.jobs:
        job.kill()
