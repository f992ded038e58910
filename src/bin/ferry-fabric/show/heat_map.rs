//! The verdict as a picture: a square of nodes by nodes for bandwidth, and one for latency.
//!
//! A bad node is a cross, a bad cable a dot, and a bad switch a band.

use std::collections::BTreeMap;
use std::io::{Result, Write};

use super::words::{self, Bandwidth, Latency, visible};
use crate::survey::{Pair, latency};
use crate::verdict::{Trouble, Verdict};

/// Along a side. With more nodes a cell stands for several, and shows the worst of their paths.
const MAX_CELLS: usize = 100;
/// In pixels.
const CELL_SIZES: (usize, usize) = (12, 48);
const SMALLEST_SIDE: usize = 384;
const LETTER_WIDTH: usize = 7;
const LINE: usize = 24;
const LONGEST_LABEL: usize = 32;

/// The most times that a figure may be worse than its median, for each colour. Colour-blind eyes see their
/// order too.
const SCALE: [(f64, &str, &str); 5] = [
    (1.1, "#deebf7", "near the median, or better"),
    (1.5, "#9ecae1", "up to 1.5 times worse"),
    (3.0, "#fed976", "up to 3 times"),
    (10.0, "#fd8d3c", "up to 10 times"),
    (f64::INFINITY, "#bd0026", "over 10 times"),
];
const OTHER_ROUTE: (&str, &str) = ("#807dba", "a lesser transport, or a port left out");
const FAILED: (&str, &str) = ("#000000", "dead, damaged or untried");

#[derive(Clone, Copy)]
enum Measure {
    Bandwidth,
    Latency,
}

/// The worst last.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Shade {
    Shortfall(f64),
    OtherRoute,
    Failed,
}

impl Shade {
    fn colour(self) -> &'static str {
        match self {
            Self::Shortfall(times) => {
                SCALE.iter().find(|step| times <= step.0).map_or(FAILED.0, |step| step.1)
            }
            Self::OtherRoute => OTHER_ROUTE.0,
            Self::Failed => FAILED.0,
        }
    }
}

fn escaped(text: &str) -> String {
    visible(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

struct HeatMap<'a> {
    verdict: &'a Verdict<'a>,
    nodes_per_cell: usize,
    cell: usize,
    /// Each is the name of its cell's first node.
    labels: Vec<String>,
}

pub fn write(out: &mut dyn Write, verdict: &Verdict<'_>) -> Result<()> {
    let nodes_per_cell = verdict.names.len().div_ceil(MAX_CELLS);
    let label = |name: &String| String::from_iter(visible(name).chars().take(LONGEST_LABEL));
    let labels = Vec::from_iter(verdict.names.iter().step_by(nodes_per_cell).map(label));
    let cell = (SMALLEST_SIDE / labels.len()).clamp(CELL_SIZES.0, CELL_SIZES.1);
    let margin = LINE + LETTER_WIDTH * labels.iter().map(|it| it.chars().count()).max().unwrap_or(0);
    let side = cell * labels.len();
    let (panel, legend_top) = (margin + side.max(SMALLEST_SIDE), margin + side + 3 * LINE);
    let (width, height) = (2 * panel + LINE, legend_top + (SCALE.len() + 3) * LINE);
    let map = HeatMap { verdict, nodes_per_cell, cell, labels };

    writeln!(out, r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}""#)?;
    writeln!(out, r#" width="{width}" height="{height}" font-family="monospace" font-size="11">"#)?;
    writeln!(out, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
    let panels = [(Measure::Bandwidth, "Bandwidth, from row to column"), (Measure::Latency, "Latency")];
    for (index, (measure, title)) in panels.into_iter().enumerate() {
        let (left, top) = (index * panel + margin, margin + 2 * LINE);
        writeln!(out, r#"<text x="{left}" y="{LINE}" font-size="16">{title}</text>"#)?;
        writeln!(out, r#"<g transform="translate({left} {top})">"#)?;
        map.labels(out)?;
        map.cells(out, measure)?;
        writeln!(out, "</g>")?;
    }
    writeln!(out, r#"<g transform="translate({margin} {legend_top})">"#)?;
    map.legend(out)?;
    writeln!(out, "</g>\n</svg>")
}

impl HeatMap<'_> {
    fn labels(&self, out: &mut dyn Write) -> Result<()> {
        self.labels.iter().enumerate().try_for_each(|(index, label)| {
            let (at, label) = (index * self.cell + self.cell / 2 + 4, escaped(label));
            writeln!(out, r#"<text x="-6" y="{at}" text-anchor="end">{label}</text>"#)?;
            writeln!(out, r#"<text x="6" y="{at}" transform="rotate(-90)">{label}</text>"#)
        })
    }

    fn cells(&self, out: &mut dyn Write, measure: Measure) -> Result<()> {
        let mut worst = BTreeMap::new();
        for (&pair, sender) in self.verdict.survey.paths.keys().flat_map(|pair| [(pair, 0), (pair, 1)]) {
            let place = [pair[sender], pair[1 - sender]].map(|rank| rank / self.nodes_per_cell);
            let own = (self.shade(measure, pair, sender), pair, sender);
            let known = worst.entry(place).or_insert(own);
            if own.0 > known.0 {
                *known = own;
            }
        }
        worst.into_iter().try_for_each(|(place, (shade, pair, sender))| {
            let ([y, x], size, fill) = (place.map(|it| it * self.cell), self.cell - 1, shade.colour());
            write!(out, r#"<rect x="{x}" y="{y}" width="{size}" height="{size}" fill="{fill}">"#)?;
            writeln!(out, "<title>{}</title></rect>", escaped(&self.caption(measure, pair, sender)))
        })
    }

    fn shade(&self, measure: Measure, pair: Pair, sender: usize) -> Shade {
        let Verdict { survey, norms, .. } = self.verdict;
        let Some(ends) = survey.paths[&pair].ends() else { return Shade::Failed };
        if self.verdict.flaws(pair).iter().any(|it| matches!(it.trouble, Trouble::Fallback | Trouble::Detour))
        {
            return Shade::OtherRoute;
        }
        let standing = norms.compare(survey, pair, ends);
        Shade::Shortfall(match measure {
            Measure::Bandwidth => standing.norm.bandwidth.median / f64::from(ends[sender].figures.bandwidth),
            Measure::Latency => standing.latency_shortfall,
        })
    }

    /// What a pointer at rest shows.
    fn caption(&self, measure: Measure, pair: Pair, sender: usize) -> String {
        let figure = self.verdict.survey.paths[&pair].ends().map(|ends| match measure {
            Measure::Bandwidth => Bandwidth(ends[sender].figures.bandwidth.into()).to_string(),
            Measure::Latency => Latency(latency(ends)).to_string(),
        });
        let troubles = self.verdict.flaws(pair).iter().map(|it| words::name(it.trouble));
        let [from, to] = [sender, 1 - sender].map(|side| &self.verdict.names[pair[side]]);
        format!("{from} to {to}: {}", words::list(figure.into_iter().chain(troubles)))
    }

    fn legend(&self, out: &mut dyn Write) -> Result<()> {
        let keys =
            SCALE.map(|(_, colour, meaning)| (colour, meaning)).into_iter().chain([OTHER_ROUTE, FAILED]);
        for (y, (fill, meaning)) in (0..).step_by(LINE).zip(keys) {
            writeln!(out, r#"<rect y="{y}" width="16" height="16" fill="{fill}"/>"#)?;
            writeln!(out, r#"<text x="{LINE}" y="{}">{meaning}</text>"#, y + 12)?;
        }
        if self.nodes_per_cell > 1 {
            let (y, nodes) = ((SCALE.len() + 2) * LINE + 12, self.nodes_per_cell);
            writeln!(
                out,
                r#"<text y="{y}">A cell shows the worst path between {nodes} nodes and {nodes}.</text>"#
            )?;
        }
        Ok(())
    }
}
