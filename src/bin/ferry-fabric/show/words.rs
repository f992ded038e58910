//! Figures, names and troubles, as people read them.

use std::fmt::{Display, Formatter, Result};

use ferry::config::{Kind, Value};

use crate::verdict::Trouble;

const LONGEST_LIST: usize = 6;

/// In seconds.
pub struct Latency(pub f64);
/// In bytes each second.
pub struct Bandwidth(pub f64);
pub struct Size(pub usize);

/// Three digits, in the first unit that needs no more.
fn scaled(out: &mut Formatter<'_>, mut value: f64, units: &[&str]) -> Result {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    write!(out, "{value:.decimals$} {}", units[unit])
}

impl Display for Latency {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        scaled(out, self.0 * 1e6, &["us", "ms", "s"])
    }
}

impl Display for Bandwidth {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        scaled(out, self.0, &["B/s", "kB/s", "MB/s", "GB/s"])
    }
}

impl Display for Size {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let text = Kind::Size(0..=u64::MAX).show(&Value::Size(self.0 as u64));
        write!(out, "{text}{}", if text.ends_with('B') { "" } else { "B" })
    }
}

/// Spells out what could steer a terminal, break a line, or reorder one.
pub fn visible(text: &str) -> String {
    let spell =
        |it: char| if matches!(it, '"' | '\'' | '\\') { it.into() } else { it.escape_debug().to_string() };
    text.chars().map(spell).collect()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn list(items: impl IntoIterator<Item: Display>) -> String {
    let mut items = items.into_iter();
    let first = Vec::from_iter(items.by_ref().take(LONGEST_LIST).map(|it| it.to_string())).join(", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// A node, and any of its ports.
pub fn place(name: &str, ports: &[String]) -> String {
    if ports.is_empty() { name.into() } else { format!("{name} ({})", list(ports)) }
}

/// What this many paths do.
pub fn predicate(trouble: Trouble, paths: usize) -> &'static str {
    let [one, many] = match trouble {
        Trouble::Untried => ["was not tried", "were not tried"],
        Trouble::Damaged => ["damages data", "damage data"],
        Trouble::Dead => ["is dead", "are dead"],
        Trouble::Fallback => ["falls back to a lesser transport", "fall back to a lesser transport"],
        Trouble::Detour => ["leaves out a port", "leave out a port"],
        Trouble::Slow => ["is slow", "are slow"],
        Trouble::Late => ["has a high latency", "have a high latency"],
    };
    if paths == 1 { one } else { many }
}

/// A variant's name, as JSON has it.
pub fn name(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}
