//! Rounds in the background, at any point, and ranks that run only when something wakes them.

use std::time::Duration;

use ferry::engine::Shift;
use ferry::transport::Repose;

use crate::world::{MAX_ROUNDS, World};

impl World {
    pub fn work_in_background(&mut self, rank: usize) -> Shift {
        self.ranks[rank].host().is_computing = true;
        let shift = self.ranks[rank].work_in_background();
        self.ranks[rank].host().is_computing = false;
        self.observe_parsed(rank);
        self.tally.note(match shift {
            Shift::Busy { .. } => "busy background round",
            Shift::Idle => "idle background round",
            Shift::Blocked => "background round beside a packet handler",
        });
        shift
    }

    /// Lets a long time pass for the senders that a rank holds back.
    pub fn outwait_budget(&mut self, rank: usize) {
        let raised = self.ranks[rank].count_holding(Duration::from_secs(1000), false);
        self.tally.add("raised budget", raised.is_some().into());
    }

    /// Every rank computes, and its thread sleeps whenever it may. Nothing must be left that a round could do.
    pub fn compute_until_rest(&mut self) {
        let living = self.living();
        self.mend();
        let mut is_asleep = vec![false; self.plan.ranks];
        for _ in 0..MAX_ROUNDS {
            let before = self.fabric.borrow().total_motion();
            let mut is_active = false;
            self.stir(100);
            for &rank in &living {
                if is_asleep[rank] && !self.ranks[rank].transport().is_woken() {
                    self.tally.note("round slept through");
                    continue;
                }
                let repose = match self.work_in_background(rank) {
                    Shift::Idle => self.ranks[rank].transport().prepare_to_sleep(),
                    _ => Repose::None,
                };
                is_asleep[rank] = repose == Repose::Deep;
                is_active |= repose == Repose::None;
            }
            if self.fabric.borrow().total_motion() == before && !is_active {
                for rank in living {
                    assert_eq!(
                        self.work_in_background(rank),
                        Shift::Idle,
                        "rank {rank} slept through its work"
                    );
                }
                return assert_eq!(
                    self.fabric.borrow().total_motion(),
                    before,
                    "a rank slept through its work"
                );
            }
        }
        panic!("still busy in the background after {MAX_ROUNDS} rounds");
    }
}
