//! Finds the faster way for a neighbour's large messages, puts and gets: direct with one copy, or streamed with two.
//!
//! Either can be twice as fast as the other. That depends on the processor, on the caches that the two cores share, on
//! the size, and on whether the neighbour is there to do its half. So both are timed as messages come.

/// Of each period's messages, the second run of [`TRIAL`] goes the way that has been slower.
const PERIOD: u16 = 512;
const TRIAL: u16 = 8;
/// The sizes that are timed apart, as they fit different caches, end at these.
const SIZE_BOUNDS: [usize; 3] = [256 << 10, 1 << 20, 4 << 20];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Direct,
    Stream,
}

#[derive(Default)]
struct Record {
    messages: u16,
    /// Recent ticks for a byte, by [`Way`].
    costs: [Option<f32>; 2],
}

/// What is known of one neighbour.
#[derive(Default)]
pub struct CopyChoice {
    records: [Record; SIZE_BOUNDS.len() + 1],
}

impl CopyChoice {
    fn record(&mut self, size: usize) -> &mut Record {
        &mut self.records[SIZE_BOUNDS.partition_point(|&bound| bound < size)]
    }

    pub fn choose(&mut self, size: usize) -> Way {
        let Record { messages, costs } = self.record(size);
        let is_trial = *messages / TRIAL == 1;
        *messages = (*messages + 1) % PERIOD;
        // One copy leaves the neighbour's core free, so it wins a close race.
        let streaming_wins = matches!(*costs, [Some(direct), Some(stream)] if stream * 1.125 < direct);
        if streaming_wins == is_trial { Way::Direct } else { Way::Stream }
    }

    /// Takes the time for `len` bytes of a message of this size.
    pub fn learn(&mut self, way: Way, size: usize, len: usize, ticks: u64) {
        let (cost, seen) = (&mut self.record(size).costs[way as usize], ticks as f32 / len.max(1) as f32);
        // One slow copy may be a page fault or a lost core, so it counts for little.
        *cost = Some(match *cost {
            Some(old) if seen < old => old.midpoint(seen).min(seen * 2.0),
            Some(old) if old > 0.0 => old + (seen - old).min(old) / 4.0,
            _ => seen,
        });
    }
}
