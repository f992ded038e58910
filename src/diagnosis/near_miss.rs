//! Finds the unmatched message that a receive was most likely meant for.

use super::names::{Names, Party, communicator, is_collective, subject};
use crate::engine::{ANY, Envelope};

/// What keeps a message from a receive, the likeliest mistake first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Difference {
    Tag,
    Communicator,
    Source,
    /// One is in a collective, and the other is not.
    Kind,
}

fn difference(wanted: Envelope, found: Envelope, names: &impl Names) -> Option<Difference> {
    let [is_source, is_tag] =
        [(wanted.source, found.source), (wanted.tag, found.tag)].map(|(a, b)| a == ANY || a == b);
    let is_process = || {
        let [a, b] = [wanted, found].map(|it| Party::source_of(it, names).world_rank);
        wanted.source == ANY || (a.is_some() && a == b)
    };
    match (is_collective(wanted.context), is_collective(found.context), wanted.context == found.context) {
        (false, false, true) if is_source && !is_tag => Some(Difference::Tag),
        (false, false, true) if is_tag && !is_source => Some(Difference::Source),
        (false, false, false) if is_tag && is_process() => Some(Difference::Communicator),
        // Nonblocking collectives have tags of their own, and may pass each other.
        (true, true, true) if is_source && !is_tag => {
            names.collective_step(wanted.tag).and(names.collective_step(found.tag)).map(|_| Difference::Tag)
        }
        (false, true, _) if wanted.source != ANY && is_process() => Some(Difference::Kind),
        _ => None,
    }
}

/// As in `tag 8 from rank 1, which has sent tag 7`.
pub fn explain(
    wanted: Envelope,
    messages: impl Iterator<Item = Envelope>,
    names: &impl Names,
) -> Option<(Difference, String)> {
    let misses = messages.filter_map(|found| Some((difference(wanted, found, names)?, found)));
    let (difference, found) = misses.min_by_key(|&(difference, _)| difference)?;
    let (source, sender) = (Party::source_of(wanted, names), Party::source_of(found, names));
    let who = match difference == Difference::Source || wanted.source == ANY {
        true => format!("and {sender}"),
        false if difference == Difference::Tag => "which".into(),
        false => "but that rank".into(),
    };
    let (awaited, sent) = (subject(wanted, names), subject(found, names));
    let [here, there] = [wanted, found].map(|it| communicator(it.context, names));
    let text = match difference {
        Difference::Tag | Difference::Source => {
            format!("{awaited} from {source}, {who} has sent {sent}, on {here}")
        }
        Difference::Communicator | Difference::Kind => {
            format!("{awaited} from {source} on {here}, {who} has sent {sent} on {there}")
        }
    };
    Some((difference, text))
}
