//! A round-robin tournament: every pair meets once, and no rank has two partners in a round.
//!
//! The ranks sit in a circle of odd length, and meet in the round that is the sum of their seats. If their
//! number is even, the last stands in the middle and takes whoever would meet itself.

use crate::launcher::Rank;
use crate::survey::Pair;

#[derive(Clone, Copy)]
pub struct Tournament {
    pub ranks: usize,
}

impl Tournament {
    pub fn rounds(self) -> usize {
        (self.ranks - 1) | 1
    }

    pub fn partner(self, rank: Rank, round: usize) -> Option<Rank> {
        let seats = self.rounds();
        if rank == seats {
            return Some(round * seats.div_ceil(2) % seats);
        }
        match (round + seats - rank) % seats {
            opposite if opposite != rank => Some(opposite),
            _ => (seats < self.ranks).then_some(seats),
        }
    }

    pub fn round_of(self, [low, high]: Pair) -> usize {
        (low + if high == self.rounds() { low } else { high }) % self.rounds()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_meets_once_in_no_more_rounds_than_ranks() {
        for ranks in (2..40).chain([1000, 1001]) {
            let tournament = Tournament { ranks };
            assert_eq!(tournament.rounds(), ranks - usize::from(ranks % 2 == 0));
            for rank in 0..ranks {
                let mut met = vec![rank];
                for round in 0..tournament.rounds() {
                    let Some(partner) = tournament.partner(rank, round) else { continue };
                    assert_eq!(tournament.partner(partner, round), Some(rank));
                    assert_eq!(tournament.round_of(crate::survey::pair(rank, partner)), round);
                    met.push(partner);
                }
                met.sort_unstable();
                assert!(met.into_iter().eq(0..ranks));
            }
        }
    }
}
