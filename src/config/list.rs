//! What the `DEVICES` and `INTERFACES` lists share.

/// Allows what some entry names (everything, if none does) and no `^` entry names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct List<Entry> {
    included: Vec<Entry>,
    excluded: Vec<Entry>,
}

impl<Entry> Default for List<Entry> {
    fn default() -> Self {
        Self { included: Vec::new(), excluded: Vec::new() }
    }
}

impl<Entry> List<Entry> {
    pub fn parse(text: &str, entry: fn(&str) -> Option<Entry>) -> Option<Self> {
        let mut list = Self::default();
        let mut excluding = false;
        let mut words = text.split([',', ';', ' ', '\t']).filter(|word| !word.is_empty());
        while let Some(word) = words.next() {
            // As in UCX and Open MPI, "^a,b" excludes both.
            excluding |= word.starts_with('^');
            let word = if word == "^" { words.next()? } else { word.strip_prefix('^').unwrap_or(word) };
            let entries = if excluding { &mut list.excluded } else { &mut list.included };
            // "all" is UCX's word.
            entries.push(entry(if word.eq_ignore_ascii_case("all") { "*" } else { word })?);
        }
        Some(list)
    }

    /// How early the list names something, if it allows it.
    pub fn position(&self, matches: impl Fn(&Entry) -> bool) -> Option<usize> {
        let position = if self.includes() { self.included.iter().position(&matches) } else { Some(0) };
        position.filter(|_| !self.excluded.iter().any(matches))
    }

    pub fn includes(&self) -> bool {
        !self.included.is_empty()
    }
}

/// A name in any letter case, in which `*` stands for any characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Glob(String);

impl Glob {
    /// Besides letters and digits, it may hold only `punctuation`.
    pub fn parse(text: &str, punctuation: &str) -> Option<Self> {
        let is_valid = text.chars().all(|c| c.is_ascii_alphanumeric() || c == '*' || punctuation.contains(c));
        (is_valid && !text.is_empty()).then(|| Self(text.to_ascii_lowercase()))
    }

    pub fn matches(&self, name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        let Some((start, rest)) = self.0.split_once('*') else { return name == self.0 };
        let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
        let between = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
        between
            .and_then(|name| middle.split('*').try_fold(name, |name, part| Some(name.split_once(part)?.1)))
            .is_some()
    }
}
