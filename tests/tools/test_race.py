"""The arithmetic behind the verdicts, on made-up samples.

Run with: PYTHONPATH=benches python3 -m unittest discover -s tests/tools
"""

import tempfile
import unittest
from pathlib import Path

from race import RaceError
from race.cases import Case, named_sets
from race.options import parse, plan_for
from race.results import Results, Sample
from race.targets import TARGETS, judge, target

RATE = Case("stream", 8)
FOUR_TIMES = target("stream:8", ["nemesis", "ucx"], 4)


def race(**times):
    samples = [
        Sample(name, str(RATE), number, seconds)
        for name, series in times.items()
        for number, seconds in enumerate(series)
    ]
    return Results("tcp", "ci/bench", "a machine", 4, list(times), samples)


class Figures(unittest.TestCase):
    def test_the_second_best_of_the_finished_samples_counts(self):
        results = race(ferry=[9, 1, None, 2, 3])
        self.assertEqual(results.time("ferry", RATE), 2)
        self.assertEqual(results.spread("ferry", RATE), 1.5)

    def test_units(self):
        self.assertAlmostEqual(Case.parse("pingpong:4k").figure(5e-6), 5)
        self.assertAlmostEqual(Case.parse("stream:8").figure(5e-6), 200)
        self.assertAlmostEqual(Case.parse("strided:1MiB").figure(1e-3), 1048.576)

    def test_results_survive_a_file_and_other_files_are_refused(self):
        with tempfile.TemporaryDirectory() as folder:
            path, results = Path(folder, "race.json"), race(ferry=[1e-6, None])
            results.save(path)
            self.assertEqual(Results.load(path), results)
            path.write_text("[]")
            self.assertRaises(RaceError, Results.load, path)

    def test_a_race_that_is_cut_short_keeps_its_samples(self):
        taken = race(ferry=[1e-6, 2e-6])

        def interrupted():
            yield from taken.samples
            raise KeyboardInterrupt

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "race.json")
            self.assertRaises(KeyboardInterrupt, race(ferry=[]).record, interrupted(), path)
            self.assertEqual(Results.load(path), taken)


class Verdicts(unittest.TestCase):
    def text(self, **times):
        return judge(FOUR_TIMES, race(**times)).text

    def test_the_fastest_rival_is_the_one_to_beat(self):
        verdict = judge(FOUR_TIMES, race(ferry=[1], nemesis=[8], ucx=[3]))
        self.assertEqual((verdict.text, verdict.rival, verdict.ratio), ("MISSED", "ucx", 3))
        self.assertEqual(self.text(ferry=[1], nemesis=[8], ucx=[4]), "met")

    def test_a_margin_inside_the_noise_is_marked(self):
        self.assertIn("control", self.text(ferry=[1], control=[1.2], nemesis=[4.4], ucx=[9]))
        self.assertNotIn("control", self.text(ferry=[1], control=[1.05], nemesis=[4.4], ucx=[9]))

    def test_an_absent_rival_is_named_but_one_that_ran_out_of_time_has_lost(self):
        self.assertEqual(self.text(ferry=[1], nemesis=[8]), "met, without ucx")
        self.assertEqual(self.text(ferry=[1], nemesis=[8], ucx=[None]), "met")

    def test_nothing_is_met_without_two_figures(self):
        self.assertEqual(self.text(ferry=[1]), "not measured")
        self.assertIn("MISSED", self.text(ferry=[None], nemesis=[8]))
        self.assertIn("no ratio", self.text(ferry=[1], nemesis=[None]))


class Plans(unittest.TestCase):
    def test_all_races_both_sides_of_every_target(self):
        for transport, goals in TARGETS.items():
            plan = plan_for(parse(["--cases", "all"]), transport)
            cases = {contender.name: plan.cases_of(contender) for contender in plan.contenders}
            for goal in goals:
                self.assertIn(goal.case, cases["ferry"])
                for rival in goal.rivals:
                    self.assertIn(goal.yardstick, cases[rival])

    def test_smoke_has_every_kind_of_case_that_the_program_has(self):
        def kinds(name):
            return {case.argument.partition(":")[0] for case in named_sets("tcp")[name]}

        self.assertEqual(kinds("smoke"), kinds("all"))

    def test_the_allreduce_of_a_pair_is_the_same_program_on_two_ranks(self):
        pair, crowd = Case.parse("pair-allreduce:8"), Case.parse("allreduce:8")
        self.assertEqual((pair.ranks, crowd.ranks), (2, 8))
        self.assertEqual(pair.argument, crowd.argument)
