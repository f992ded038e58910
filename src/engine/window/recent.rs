//! A map that remembers where its last key was, as one operation asks for the same window and peer many times.

use std::hash::Hash;
use std::ops::{Deref, DerefMut};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

pub struct RecentMap<K, V> {
    map: IndexMap<K, V, FxBuildHasher>,
    /// Only a guess, so the map may change freely.
    last: usize,
}

impl<K, V> Default for RecentMap<K, V> {
    fn default() -> Self {
        Self { map: IndexMap::default(), last: 0 }
    }
}

impl<K: Copy + Eq + Hash, V> RecentMap<K, V> {
    #[inline(always)]
    fn is_last(&self, key: K) -> bool {
        self.map.get_index(self.last).is_some_and(|(&last, _)| last == key)
    }

    #[inline(always)]
    pub fn find(&mut self, key: K) -> Option<&mut V> {
        if !self.is_last(key) {
            self.last = self.map.get_index_of(&key)?;
        }
        Some(&mut self.map[self.last])
    }

    #[inline(always)]
    pub fn find_or_add(&mut self, key: K) -> &mut V
    where
        V: Default,
    {
        if !self.is_last(key) {
            self.last = self.map.get_index_of(&key).unwrap_or_else(|| self.add(key));
        }
        &mut self.map[self.last]
    }

    #[cold]
    fn add(&mut self, key: K) -> usize
    where
        V: Default,
    {
        self.map.insert_full(key, V::default()).0
    }
}

impl<K, V> Deref for RecentMap<K, V> {
    type Target = IndexMap<K, V, FxBuildHasher>;

    fn deref(&self) -> &Self::Target {
        &self.map
    }
}

impl<K, V> DerefMut for RecentMap<K, V> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.map
    }
}
