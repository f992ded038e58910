//! A verdict in each of its forms. Names come from other hosts, so each form makes sure that they stay text.

mod heat_map;
mod json;
mod output;
mod table;
pub mod words;

use std::io::{self, Write};

pub use output::Outputs;

use crate::options::Options;
use crate::verdict::Verdict;

#[derive(Clone, Copy)]
pub enum Form {
    Table,
    Json,
    HeatMap,
}

impl Form {
    pub fn write(self, out: &mut dyn Write, verdict: &Verdict<'_>, options: &Options) -> io::Result<()> {
        match self {
            Self::Table => table::write(out, verdict, options),
            Self::Json => json::write(out, verdict),
            Self::HeatMap => heat_map::write(out, verdict),
        }
    }
}
