//! A queue that can be searched by several kinds of key in constant time, and pays for each only when it has to.
//!
//! Most programs match in order, so the oldest entry is the one wanted. Entries are therefore hashed lazily: all at
//! once, by the first search that the oldest does not satisfy, and only by the kind of key that it uses.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use slab::Slab;

const NONE: u32 = u32::MAX;

/// One way to search a queue, numbered from 0 to 7.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct View(pub u8);

pub trait Keyed {
    fn key(&self, view: View) -> u64;
}

/// A position in a queue, good until that entry is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position(u32);

struct Node<T> {
    older: u32,
    newer: u32,
    /// A bit for each view in which it has been hashed.
    views: u8,
    value: T,
}

/// The entries that one view has hashed. Those with the same key form a circle, in order of age.
#[derive(Default)]
struct Index {
    oldest: HashTable<u32>,
    /// By position: the entries before and after it.
    circles: Vec<[u32; 2]>,
}

pub struct Queue<T> {
    nodes: Slab<Node<T>>,
    oldest: u32,
    newest: u32,
    indexes: Vec<Index>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), oldest: NONE, newest: NONE, indexes: Vec::new() }
    }
}

fn hash(key: u64) -> u64 {
    FxBuildHasher.hash_one(key)
}

impl<T: Keyed> Queue<T> {
    #[inline(always)]
    pub fn push(&mut self, value: T) {
        if self.nodes.len() == self.nodes.capacity() {
            self.grow();
        }
        let new = self.nodes.insert(Node { older: self.newest, newer: NONE, views: 0, value }) as u32;
        match std::mem::replace(&mut self.newest, new) {
            NONE => self.oldest = new,
            older => self.nodes[older as usize].newer = new,
        }
    }

    /// Small steps keep a flood's cost close to what it holds.
    fn step(&self) -> usize {
        self.nodes.len() / 8 + 8
    }

    #[cold]
    fn grow(&mut self) {
        self.nodes.reserve_exact(self.step());
    }

    /// False if a push could run out of memory. A slab cannot try to grow, so a vector tries for it, and for the
    /// indexes.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.nodes.len() < self.nodes.capacity()
            || Vec::<Node<T>>::new().try_reserve_exact(4 * self.step()).is_ok()
    }

    #[inline]
    pub fn get(&self, position: Position) -> &T {
        &self.nodes[position.0 as usize].value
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
    #[inline]
    pub fn find(&mut self, view: View, key: u64, is_wanted: impl Fn(&T) -> bool) -> Option<Position> {
        let oldest = self.oldest()?;
        if self.get(oldest).key(view) == key && is_wanted(self.get(oldest)) {
            return Some(oldest);
        }
        self.hash_the_rest(view);
        let index = &self.indexes[usize::from(view.0)];
        let first = *index.oldest.find(hash(key), |&it| self.get(Position(it)).key(view) == key)?;
        let next = |&here: &u32| Some(index.circles[here as usize][1]).filter(|&next| next != first);
        std::iter::successors(Some(first), next).map(Position).find(|&it| is_wanted(self.get(it)))
    }

    fn hash_the_rest(&mut self, view: View) {
        let (mut next, mut before) = (NONE, self.newest);
        while before != NONE && self.nodes[before as usize].views & 1 << view.0 == 0 {
            (next, before) = (before, self.nodes[before as usize].older);
        }
        self.indexes.resize_with(self.indexes.len().max(usize::from(view.0) + 1), Index::default);
        let (index, nodes) = (&mut self.indexes[usize::from(view.0)], &mut self.nodes);
        index.circles.reserve_exact(nodes.capacity() - index.circles.len());
        index.circles.resize(nodes.capacity(), [NONE; 2]);
        while next != NONE {
            index.add(next, |it| nodes[it as usize].value.key(view));
            nodes[next as usize].views |= 1 << view.0;
            next = nodes[next as usize].newer;
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, Position(position): Position) -> T {
        if self.nodes[position as usize].views != 0 {
            self.unhash(position);
        }
        let node = self.nodes.remove(position as usize);
        match node.older {
            NONE => self.oldest = node.newer,
            older => self.nodes[older as usize].newer = node.newer,
        }
        match node.newer {
            NONE => self.newest = node.older,
            newer => self.nodes[newer as usize].older = node.older,
        }
        node.value
    }

    #[inline(never)]
    fn unhash(&mut self, position: u32) {
        let node = &self.nodes[position as usize];
        for (view, index) in (0..).zip(&mut self.indexes).filter(|(view, _)| node.views & 1 << view != 0) {
            index.remove(position, node.value.key(View(view)));
        }
    }

    /// Removes the unwanted entries, and returns them oldest first.
    pub fn extract(&mut self, mut is_unwanted: impl FnMut(&T) -> bool) -> Vec<T> {
        let unwanted: Vec<_> = self.positions().filter(|&position| is_unwanted(self.get(position))).collect();
        unwanted.into_iter().map(|position| self.remove(position)).collect()
    }
}

impl Index {
    /// For an entry that is newer than all that it holds.
    fn add(&mut self, new: u32, key_of: impl Fn(u32) -> u64) {
        let key = key_of(new);
        let entry = self.oldest.entry(hash(key), |&it| key_of(it) == key, |&it| hash(key_of(it)));
        let first = *entry.or_insert(new).get();
        self.circles[new as usize] = [new, first];
        let last = std::mem::replace(&mut self.circles[first as usize][0], new);
        self.circles[new as usize][0] = last;
        self.circles[last as usize][1] = new;
    }

    fn remove(&mut self, position: u32, key: u64) {
        let [before, after] = self.circles[position as usize];
        self.circles[before as usize][1] = after;
        self.circles[after as usize][0] = before;
        match self.oldest.find_entry(hash(key), |&it| it == position) {
            Ok(entry) if after == position => drop(entry.remove()),
            Ok(entry) => *entry.into_mut() = after,
            Err(_) => {}
        }
    }
}
