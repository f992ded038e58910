//! A queue of any length, in a few lines.

use serde::Serialize;

use super::names::{self, Names, Party};
use crate::engine::census::Item;

const MAX_GROUPS: usize = 8;

#[derive(Debug, Serialize)]
pub struct Queue {
    pub count: u64,
    pub bytes: u64,
    pub groups: Vec<Group>,
    /// How many are in no group.
    pub unlisted: u64,
}

/// Those with the same communicator and party, and a range of tags.
#[derive(Debug, Serialize)]
pub struct Group {
    pub communicator: String,
    #[serde(flatten)]
    pub party: Party,
    pub is_collective: bool,
    pub collective_step: Option<&'static str>,
    /// -1 for any.
    pub lowest_tag: i32,
    pub highest_tag: i32,
    pub count: u64,
    pub bytes: u64,
}

/// The first few groups of one way to sort items.
struct Tally<K>(Vec<(K, Group)>);

impl<K: PartialEq> Tally<K> {
    fn add(&mut self, key: K, item: Item, describe: impl FnOnce() -> Group) {
        if self.0.len() < MAX_GROUPS && self.0.iter().all(|(other, _)| *other != key) {
            return self.0.push((key, describe()));
        }
        let Some((_, group)) = self.0.iter_mut().find(|(other, _)| *other == key) else { return };
        let tag = item.envelope.tag;
        group.collective_step.take_if(|_| tag != group.lowest_tag);
        (group.lowest_tag, group.highest_tag) = (group.lowest_tag.min(tag), group.highest_tag.max(tag));
        (group.count, group.bytes) = (group.count + 1, group.bytes.saturating_add(item.size as u64));
    }

    fn count(&self) -> u64 {
        self.0.iter().map(|(_, group)| group.count).sum()
    }

    fn into_groups(self) -> Vec<Group> {
        self.0.into_iter().map(|(_, group)| group).collect()
    }
}

impl Group {
    pub fn new(Item { envelope, size }: Item, party: Party, names: &impl Names) -> Self {
        let is_collective = names::is_collective(envelope.context);
        Self {
            communicator: names::communicator(envelope.context, names),
            party,
            is_collective,
            collective_step: is_collective.then(|| names.collective_step(envelope.tag)).flatten(),
            lowest_tag: envelope.tag,
            highest_tag: envelope.tag,
            count: 1,
            bytes: size as u64,
        }
    }
}

impl Queue {
    /// Each tag gets a group of its own if there is room. Items come with a key for their party.
    pub fn new<P: Copy + PartialEq>(
        items: impl Iterator<Item = (P, Item)>,
        describe: impl Fn(P, Item) -> Group,
    ) -> Self {
        let (mut by_tag, mut by_party, mut count, mut bytes) =
            (Tally(Vec::new()), Tally(Vec::new()), 0, 0u64);
        for (party, item) in items {
            let key = (item.envelope.context, party);
            by_tag.add((key, item.envelope.tag), item, || describe(party, item));
            by_party.add(key, item, || describe(party, item));
            (count, bytes) = (count + 1, bytes.saturating_add(item.size as u64));
        }
        let (listed, groups) = match by_tag.count() == count {
            true => (count, by_tag.into_groups()),
            false => (by_party.count(), by_party.into_groups()),
        };
        Self { count, bytes, groups, unlisted: count - listed }
    }

    /// For receives and messages.
    pub fn by_source(items: impl Iterator<Item = Item>, names: &impl Names) -> Self {
        let describe = |_, item: Item| Group::new(item, Party::source_of(item.envelope, names), names);
        Self::new(items.map(|item| (item.envelope.source, item)), describe)
    }
}
