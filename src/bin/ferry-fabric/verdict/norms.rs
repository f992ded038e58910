//! What is usual among paths of a kind. Medians say so, since outliers cannot move them.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::survey::{End, Pair, Survey, Transport, bandwidth, latency, transport};

/// Latency grows with each switch on the way, even in a sound fabric.
const LATENCY_LEEWAY: f64 = 2.0;
/// Ranks on one machine compete for its processors, so their figures are the scheduler's doing.
const SHARED_MACHINE_LEEWAY: f64 = 3.0;

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub best: f64,
    pub median: f64,
    pub worst: f64,
}

impl Spread {
    pub fn of_latencies(mut values: Vec<f64>) -> Option<Self> {
        values.sort_unstable_by(f64::total_cmp);
        Self::of_best_first(&values)
    }

    pub fn of_bandwidths(mut values: Vec<f64>) -> Option<Self> {
        values.sort_unstable_by(|one, other| other.total_cmp(one));
        Self::of_best_first(&values)
    }

    /// Of two in the middle it takes the better: one bad node among four spoils half of the paths.
    fn of_best_first(values: &[f64]) -> Option<Self> {
        Some(Self { best: *values.first()?, median: values[(values.len() - 1) / 2], worst: *values.last()? })
    }
}

/// Only paths of one class are compared.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Class {
    pub transport: Transport,
    pub is_within_host: bool,
}

impl Class {
    pub fn of(survey: &Survey, pair: Pair, ends: &[End; 2]) -> Self {
        Self { transport: transport(ends), is_within_host: survey.is_within_host(pair) }
    }
}

#[derive(Serialize)]
pub struct Norm {
    #[serde(flatten)]
    pub class: Class,
    pub paths: usize,
    pub latency: Spread,
    /// Each direction counts.
    pub bandwidth: Spread,
}

pub struct Norms {
    /// The best transport first.
    pub all: Vec<Norm>,
    tolerance: f64,
}

/// A path's figures beside its norm. A shortfall is 1 at the median, and larger when worse.
pub struct Standing<'a> {
    pub norm: &'a Norm,
    pub latency_shortfall: f64,
    pub bandwidth_shortfall: f64,
    pub is_late: bool,
    pub is_slow: bool,
}

impl Norms {
    pub fn new(survey: &Survey, tolerance: f64) -> Self {
        let mut classes = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (pair, ends) in survey.working() {
            let (latencies, bandwidths) = classes.entry(Class::of(survey, pair, ends)).or_default();
            latencies.push(latency(ends));
            bandwidths.extend(ends.iter().map(|it| f64::from(it.figures.bandwidth)));
        }
        let norm = |(class, (latencies, bandwidths)): (_, (Vec<_>, _))| {
            Some(Norm {
                class,
                paths: latencies.len(),
                latency: Spread::of_latencies(latencies)?,
                bandwidth: Spread::of_bandwidths(bandwidths)?,
            })
        };
        Self { all: classes.into_iter().filter_map(norm).collect(), tolerance }
    }

    pub fn compare(&self, survey: &Survey, pair: Pair, ends: &[End; 2]) -> Standing<'_> {
        let class = Class::of(survey, pair, ends);
        let norm = self.all.iter().find(|it| it.class == class).expect("the path is in the survey");
        let latency_shortfall = latency(ends) / norm.latency.median;
        let bandwidth_shortfall = norm.bandwidth.median / bandwidth(ends);
        let tolerance =
            self.tolerance * if survey.is_within_machine(pair) { SHARED_MACHINE_LEEWAY } else { 1.0 };
        Standing {
            norm,
            latency_shortfall,
            bandwidth_shortfall,
            is_late: latency_shortfall > tolerance * LATENCY_LEEWAY,
            is_slow: bandwidth_shortfall > tolerance,
        }
    }
}
