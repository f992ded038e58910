//! Many first-in, first-out lists that share one store, so that a quiet peer's lists cost next to nothing.

use std::num::NonZeroU32;

use slab::Slab;

/// Counts from 1, so that an empty list needs no flag.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Place(NonZeroU32);

impl Place {
    fn new(key: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(key as u32))
    }

    fn key(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// The ends of one list in a [`Store`].
#[derive(Default)]
pub struct Fifo(Option<(Place, Place)>);

impl Fifo {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}

/// It keeps the room that it has grown to, so steady traffic allocates nothing.
pub struct Store<T>(Slab<(T, Option<Place>)>);

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T> Store<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, list: &mut Fifo, value: T) {
        let new = Place::new(self.0.insert((value, None)));
        let first = list.0.map_or(new, |(first, last)| {
            self.0[last.key()].1 = Some(new);
            first
        });
        list.0 = Some((first, new));
    }

    pub fn front(&self, list: &Fifo) -> Option<&T> {
        list.0.map(|(first, _)| &self.0[first.key()].0)
    }

    pub fn iter<'a>(&'a self, list: &Fifo) -> impl Iterator<Item = &'a T> + use<'a, T> {
        let places = std::iter::successors(list.0.map(|(first, _)| first), |&it| self.0[it.key()].1);
        places.map(|it| &self.0[it.key()].0)
    }

    pub fn pop(&mut self, list: &mut Fifo) -> Option<T> {
        let (first, last) = list.0?;
        let (value, next) = self.0.remove(first.key());
        list.0 = next.map(|next| (next, last));
        Some(value)
    }

    pub fn remove_first(&mut self, list: &mut Fifo, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let (first, last) = list.0?;
        if is_wanted(&self.0[first.key()].0) {
            return self.pop(list);
        }
        let mut before = first;
        loop {
            let here = self.0[before.key()].1?;
            if is_wanted(&self.0[here.key()].0) {
                let (value, next) = self.0.remove(here.key());
                self.0[before.key()].1 = next;
                list.0 = Some((first, if here == last { before } else { last }));
                return Some(value);
            }
            before = here;
        }
    }
}
