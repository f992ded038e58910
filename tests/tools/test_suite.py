"""The parts of ci/suite whose mistakes would pass for good news.

Run with: python3 -m unittest discover -s tests/tools
"""

import os
import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "ci"))

from tools import selection
from tools.processes import Failure, Outcome, run_job
from tools.results import FAILED, PASSED, Result, Results
from tools.testlist import Entry, parse_entry
from tools.verdict import complaint

IBSEND = "Failed to cancel an Ibsend request\n"


def passes(status, output, program="coll/any", result_test=""):
    return not complaint(Entry(program, result_test=result_test), Outcome(status, output, 1))


def hydra_says(signal):
    return f" No Errors\nEXIT STRING: {signal}\nsecond line\nthird line\n"


class Verdicts(unittest.TestCase):
    def test_success_takes_status_0_and_the_words_and_nothing_else(self):
        self.assertTrue(passes(0, " No Errors\n"))
        self.assertFalse(passes(1, " No Errors\n"))
        self.assertFalse(passes(None, " No Errors\n"))
        self.assertFalse(passes(0, ""))
        self.assertFalse(passes(0, "ferry[host:0] warn: anything\n No Errors\n"))

    def test_a_lost_peer_is_expected_only_where_a_rank_dies(self):
        loss = "ferry[host:0] warn: lost rank 1 on host: it has probably died\n No Errors\n"
        self.assertTrue(passes(1, loss, result_test="TestStatusNoErrors"))
        self.assertFalse(passes(0, loss))
        self.assertFalse(passes(1, loss.replace("lost", "ignoring"), result_test="TestStatusNoErrors"))

    def test_a_job_that_must_fail_may_neither_succeed_nor_hang(self):
        for result_test in ("TestStatus", "TestErrFatal", "TestStatusNoErrors"):
            self.assertTrue(passes(1, " No Errors\n", result_test=result_test))
            self.assertFalse(passes(0, " No Errors\n", result_test=result_test))
            self.assertFalse(passes(None, " No Errors\n", result_test=result_test))

    def test_a_crash_is_not_taken_for_hydras_false_hangup(self):
        self.assertTrue(passes(1, hydra_says("Hangup (signal 1)"), result_test="TestStatusNoErrors"))
        crash = hydra_says("Segmentation fault (signal 11)")
        self.assertFalse(passes(11, crash, result_test="TestStatusNoErrors"))

    def test_scancel_may_fail_only_its_buffered_cases(self):
        best = IBSEND * 4 + " Found 4 errors\n"
        self.assertTrue(passes(1, best, "pt2pt/scancel"))
        self.assertFalse(passes(1, best, "pt2pt/pscancel"))
        self.assertFalse(passes(1, best.replace("Ibsend", "Isend", 1), "pt2pt/scancel"))


class Lists(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_a_line_of_a_test_list(self):
        line = "put 4 arg=-n=1 env=A=b=c mpiexecarg=-l timeLimit=9 mem=1.5 strict=false xfail=t1"
        expected = Entry("rma/put", 4, ["-n=1"], {"A": "b=c"}, ["-l"], 9, 1.5, xfail=True)
        self.assertEqual(parse_entry("rma", line.split()), expected)
        self.assertRaises(Failure, parse_entry, "rma", ["put", "4", "unheard=of"])

    def test_a_name_does_not_catch_longer_ones(self):
        self.assertTrue(Entry("pt2pt/scancel").is_named("pt2pt/scancel"))
        self.assertFalse(Entry("pt2pt/scancel2").is_named("pt2pt/scancel"))

    def test_a_left_out_test_needs_a_scope_a_real_name_and_a_reason(self):
        entry, path = Entry("rma/put"), self.folder / "list"
        path.write_text("guest | rma/put | slow\n")
        self.assertIn(entry, selection.NameList.read(path, ["guest"], [entry]))
        self.assertNotIn(entry, selection.NameList.read(path, ["host"], [entry]))
        for line in ("all | rma/put", "all | rma/put |", "all | rma/gone | slow", "moon | rma/put | far"):
            path.write_text(line)
            self.assertRaises(Failure, selection.NameList.read, path, ["all"], [entry])

    def test_a_sample_has_each_size_class_of_each_program(self):
        def pool(counts):
            return [Entry(p, arguments=[f"-count={n}"], from_pool_list=True) for p in "ab" for n in counts]

        plain = [Entry("a"), Entry("a", 4)]
        sample = selection.sampled(plain + pool([1, 512, 65530, 262144, 16000000]))
        self.assertEqual(sample, plain + pool([1, 65530, 16000000]))

    def test_results_continue_only_under_the_same_conditions(self):
        entry, path = Entry("rma/put"), self.folder / "results"
        Results(path, {"transport": "tcp"}).add(Result(entry.name, FAILED))
        Results(path, {"transport": "tcp"}).add(Result(entry.name, PASSED))
        self.assertEqual(Results(path, {"transport": "tcp"}).of(entry).verdict, PASSED)
        self.assertRaises(Failure, Results, path, {"transport": "verbs"})


class Jobs(unittest.TestCase):
    def test_a_process_in_another_session_ends_with_its_job(self):
        script = "setsid sleep 60 & echo $!; "
        for ending, limit, status in (("exit 3", 60, 3), ("wait", 2, None)):
            outcome = run_job(["sh", "-c", script + ending], os.environ, Path("/"), limit)
            self.assertEqual(outcome.status, status)
            self.assertFalse(Path("/proc", str(int(outcome.output))).exists())
