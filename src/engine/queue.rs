//! A queue that can be searched by key in constant time, and pays for that only when it has to.
//!
//! Most programs match in order, so the oldest entry is the one wanted. Entries are therefore hashed lazily:
//! all at once, by the first search that the oldest does not satisfy.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use slab::Slab;

const NONE: u32 = u32::MAX;

/// A position in a queue, good until that entry is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position(u32);

struct Node<T> {
    key: u64,
    older: u32,
    newer: u32,
    /// The next newer entry with this key, in a circle. `NONE` while the entry is not hashed.
    same: u32,
    value: T,
}

pub struct Queue<T> {
    nodes: Slab<Node<T>>,
    oldest: u32,
    newest: u32,
    /// The newest hashed entry of each key.
    circles: HashTable<u32>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), oldest: NONE, newest: NONE, circles: HashTable::new() }
    }
}

fn hash(key: u64) -> u64 {
    FxBuildHasher.hash_one(key)
}

impl<T> Queue<T> {
    #[inline(always)]
    pub fn push(&mut self, key: u64, value: T) {
        if self.nodes.len() == self.nodes.capacity() {
            self.grow();
        }
        let new = self.nodes.insert(Node { key, older: self.newest, newer: NONE, same: NONE, value }) as u32;
        match std::mem::replace(&mut self.newest, new) {
            NONE => self.oldest = new,
            older => self.nodes[older as usize].newer = new,
        }
    }

    /// Small steps keep a flood's cost close to what it holds.
    #[cold]
    fn grow(&mut self) {
        self.nodes.reserve_exact(self.nodes.len() / 8 + 8);
    }

    #[inline]
    pub fn get(&self, position: Position) -> (u64, &T) {
        let node = &self.nodes[position.0 as usize];
        (node.key, &node.value)
    }

    #[inline]
    pub fn oldest(&self) -> Option<Position> {
        (self.oldest != NONE).then_some(Position(self.oldest))
    }

    /// Oldest first.
    pub fn positions(&self) -> impl Iterator<Item = Position> {
        let newer = |position: &Position| {
            Some(Position(self.nodes[position.0 as usize].newer)).filter(|next| next.0 != NONE)
        };
        std::iter::successors(self.oldest(), newer)
    }

    /// The oldest entry with this key that is also wanted.
    pub fn find(&mut self, key: u64, is_wanted: impl Fn(&T) -> bool) -> Option<Position> {
        let oldest = self.oldest()?;
        if self.get(oldest).0 == key && is_wanted(self.get(oldest).1) {
            return Some(oldest);
        }
        self.hash_the_rest();
        let newest = *self.circles.find(hash(key), |&it| self.nodes[it as usize].key == key)?;
        let mut here = newest;
        loop {
            here = self.nodes[here as usize].same;
            if is_wanted(&self.nodes[here as usize].value) {
                return Some(Position(here));
            } else if here == newest {
                return None;
            }
        }
    }

    fn hash_the_rest(&mut self) {
        let (mut next, mut before) = (NONE, self.newest);
        while before != NONE && self.nodes[before as usize].same == NONE {
            (next, before) = (before, self.nodes[before as usize].older);
        }
        while next != NONE {
            let nodes = &mut self.nodes;
            let key = nodes[next as usize].key;
            let key_of = |it: &u32| nodes[*it as usize].key;
            let entry = self.circles.entry(hash(key), |it| key_of(it) == key, |it| hash(key_of(it)));
            let previous = std::mem::replace(entry.or_insert(next).into_mut(), next);
            nodes[next as usize].same = next;
            nodes[next as usize].same = std::mem::replace(&mut nodes[previous as usize].same, next);
            next = nodes[next as usize].newer;
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, Position(index): Position) -> (u64, T) {
        let node = self.nodes.remove(index as usize);
        match node.older {
            NONE => self.oldest = node.newer,
            older => self.nodes[older as usize].newer = node.newer,
        }
        match node.newer {
            NONE => self.newest = node.older,
            newer => self.nodes[newer as usize].older = node.older,
        }
        if node.same != NONE {
            self.leave_circle(index, node.key, node.same);
        }
        (node.key, node.value)
    }

    fn leave_circle(&mut self, index: u32, key: u64, after: u32) {
        let nodes = &mut self.nodes;
        let entry = self.circles.find_entry(hash(key), |&it| it == index || nodes[it as usize].key == key);
        let mut newest = entry.expect("a hashed entry has a circle");
        if after == index {
            newest.remove();
            return;
        }
        // Only a cancel takes any but the oldest, which follows the newest.
        let mut before = if *newest.get() == index { after } else { *newest.get() };
        while nodes[before as usize].same != index {
            before = nodes[before as usize].same;
        }
        nodes[before as usize].same = after;
        if *newest.get() == index {
            *newest.get_mut() = before;
        }
    }

    /// Removes the unwanted entries, and returns them oldest first.
    pub fn extract(&mut self, mut is_unwanted: impl FnMut(u64, &T) -> bool) -> Vec<(u64, T)> {
        let unwanted = self.positions().filter(|&position| {
            let (key, value) = self.get(position);
            is_unwanted(key, value)
        });
        unwanted.collect::<Vec<_>>().into_iter().map(|position| self.remove(position)).collect()
    }
}
