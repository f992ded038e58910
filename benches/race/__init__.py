"""Races ferry against its peers and the floor. ci/bench builds the programs, and then runs this."""


class RaceError(Exception):
    """The race cannot go on; the text says why."""
