"""One rank's run of one of mpi4py's test modules: mpi4py_rank.py FOLDER MODULE.

Writes each test's verdict to verdicts-RANK.json in the current folder, once all have ended.
"""

import importlib
import json
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path


def cases(suite: unittest.TestSuite) -> Iterator[str]:
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test.id()]


def run(suite: unittest.TestSuite) -> dict[str, str]:
    verdicts = dict.fromkeys(cases(suite), "passed")
    result = unittest.TextTestRunner(verbosity=2).run(suite)
    verdicts |= {test.id(): "skipped" for test, _ in result.skipped}
    verdicts |= {test.id(): "expected failure" for test, _ in result.expectedFailures}
    verdicts |= {test.id(): "unexpected success" for test in result.unexpectedSuccesses}
    verdicts |= {test.id(): "failed" for test, _ in result.failures + result.errors}
    return verdicts


def main(folder: str, module: str) -> None:
    sys.path[0] = folder
    # Unless these count as switched off, the tests assume a GPU and do not spawn.
    sys.modules.update(dict.fromkeys(["cupy", "numba"]))  # type: ignore[arg-type]
    rank = importlib.import_module("mpi4py.MPI").COMM_WORLD.rank
    verdicts = run(unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(module)))
    Path(f"verdicts-{rank}.json").write_text(json.dumps(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
