//! Decides which mappings are watched, so that watching costs the program little.
//!
//! The kernel never merges a watched mapping with an unwatched one, nor the two later if both have been written
//! to. That can fail the program's `mremap`, which takes one mapping only, and uses up `vm.max_map_count`. So:
//!
//! - mappings are watched whole, along with all that `mprotect` could join to them;
//! - the heap's last page is left out, so that `brk` extends that page's mapping and makes no new one;
//! - nothing can help a new mapping that lands beside a watched one, so the number watched is bounded.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::{BufReader, Read};
use std::ops::Range;

use super::layout::{self, Site, Surroundings};
use super::watch::{Watch, heap_tip};

/// Each can cost the process two more mappings, of the 65,530 that it may have by default.
const MAX_WATCHED: usize = 4096;
/// How often a buffer may take in the heap's last page. Each time can cost a mapping.
const MAX_HEAP_TIPS: u32 = 4;

/// The bytes of `/proc/self/maps` that a transfer pays for: reading them takes less than registering it.
const READ_PER_TRANSFER: usize = 4 << 10;
const READ_PER_MIB: usize = 4 << 10;
/// How far reading may run ahead of the transfers that pay for it.
const MAX_DEBT: usize = 256 << 10;

const MAX_REFUSED: usize = 64;
const MAX_SKIPS: u32 = 64;

/// Addresses that could not be watched. Nothing tells when they are mapped anew, so they get further tries,
/// ever more rarely.
struct Refused {
    bytes: Range<usize>,
    skips: u32,
    skips_left: u32,
}

#[derive(Default)]
pub struct Coverage {
    /// An address in each range that was watched, and may still be.
    watched: BTreeSet<usize>,
    last_checked: usize,
    heap_tips: u32,
    refused: VecDeque<Refused>,
    debt: usize,
}

impl Coverage {
    pub fn count_transfer(&mut self, len: usize) {
        self.debt = self.debt.saturating_sub(READ_PER_TRANSFER + (len >> 20) * READ_PER_MIB);
    }

    /// Whether the pages were refused before, and it is too soon to try again.
    pub fn skips(&mut self, pages: &Range<usize>) -> bool {
        let Some(refused) = self.refused.iter_mut().find(|refused| overlap(&refused.bytes, pages)) else {
            return false;
        };
        let is_due = refused.skips_left == 0 && self.debt < MAX_DEBT;
        refused.skips_left = refused.skips_left.saturating_sub(1);
        !is_due
    }

    /// What to watch for the sake of these pages, if they can be watched and finding out is affordable.
    pub fn plan(&mut self, watch: &Watch, pages: &Range<usize>) -> Option<Surroundings> {
        if self.skips(pages) || self.debt >= MAX_DEBT || !self.make_room(watch) {
            return None;
        }
        let refused = match self.locate(pages) {
            Some(Site::Private(around)) => match self.spare_heap_tip(around, pages) {
                Some(around) => return Some(around),
                None => pages.clone(),
            },
            Some(Site::Foreign(mapping)) => mapping,
            None => pages.clone(),
        };
        self.refuse(refused);
        None
    }

    /// Carries out a plan.
    pub fn extend(&mut self, watch: &Watch, around: &Surroundings, pages: &Range<usize>) -> bool {
        // A neighbour, or the holders themselves, may be watched by another library.
        let Some(added) = [&around.joinable, &around.holders].into_iter().find(|range| watch.add(range))
        else {
            self.refuse(around.holders.clone());
            return false;
        };
        while let Some(&address) = self.watched.range(added.clone()).next() {
            self.watched.remove(&address);
        }
        self.watched.insert(pages.start);
        self.refused.retain(|refused| !overlap(&refused.bytes, added));
        true
    }

    fn locate(&mut self, pages: &Range<usize>) -> Option<Site> {
        let mut maps = File::open("/proc/self/maps").ok()?.take(u64::MAX);
        let site = layout::locate(BufReader::new(&mut maps), pages);
        self.debt += (u64::MAX - maps.limit()) as usize;
        site
    }

    fn spare_heap_tip(&mut self, mut around: Surroundings, pages: &Range<usize>) -> Option<Surroundings> {
        let tip = heap_tip();
        if overlap(pages, &tip) {
            self.heap_tips = self.heap_tips.saturating_add(1);
            return (self.heap_tips <= MAX_HEAP_TIPS).then_some(around);
        }
        for range in [&mut around.holders, &mut around.joinable] {
            if range.end == tip.end {
                range.end = tip.start;
            }
        }
        Some(around)
    }

    /// At the bound, looks among a few ranges, in turn, for one that the program has unmapped.
    fn make_room(&mut self, watch: &Watch) -> bool {
        if self.watched.len() < MAX_WATCHED {
            return true;
        }
        let in_turn = self.watched.range(self.last_checked + 1..).chain(&self.watched).copied();
        let mut checked = in_turn.take(8).inspect(|&address| self.last_checked = address);
        let gone = checked.find(|&address| !watch.covers(address));
        gone.is_some_and(|address| self.watched.remove(&address))
    }

    pub fn refuse(&mut self, bytes: Range<usize>) {
        let earlier = self.refused.iter().position(|refused| refused.bytes == bytes);
        let earlier = earlier.and_then(|index| self.refused.remove(index));
        let skips = earlier.map_or(1, |refused| (2 * refused.skips).min(MAX_SKIPS));
        self.refused.truncate(MAX_REFUSED - 1);
        self.refused.push_front(Refused { bytes, skips, skips_left: skips });
    }
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}
