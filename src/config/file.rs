//! A site's defaults: a file of `NAME = value` lines.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::value::tidy;

/// A wrong path may name a device or a data set.
const MAX_LEN: u64 = 1 << 20;

/// Where a line is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub path: PathBuf,
    pub line: usize,
}

impl std::fmt::Display for Place {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}, line {}", self.path.to_string_lossy().escape_debug(), self.line)
    }
}

pub fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_LEN + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_LEN {
        return Err(io::Error::other("it has more than a mebibyte"));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

/// Each line that says something, with its number: its name and value, or else all of it.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, Result<(&str, &str), &str>)> {
    let lines = text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'));
    (1..).zip(lines).filter_map(|(number, line)| {
        let said = line.split('#').next()?.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        (!said.is_empty() && !said.starts_with(';')).then(|| (number, assignment(said).ok_or(said)))
    })
}

/// Lines are often pasted from a job script.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let name = match name.split_once(char::is_whitespace) {
        Some((word, name)) if word.eq_ignore_ascii_case("export") => tidy(name),
        _ => tidy(name),
    };
    (!name.is_empty()).then(|| (name, value.trim_end_matches(';').trim()))
}
