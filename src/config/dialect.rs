//! How the host's users spell a setting, so that a message names what they can type.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::PREFIX;

const MCA_PREFIX: &str = "mtl_ferry_";

static IS_OPEN_MPI: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Mpich,
    OpenMpi,
}

impl Dialect {
    /// MPICH's, until another is adopted.
    pub fn current() -> Self {
        if IS_OPEN_MPI.load(Relaxed) { Self::OpenMpi } else { Self::Mpich }
    }

    pub fn adopt(self) {
        IS_OPEN_MPI.store(self == Self::OpenMpi, Relaxed);
    }

    pub fn name(self, ending: &str) -> String {
        match self {
            Self::Mpich => format!("{PREFIX}{ending}"),
            Self::OpenMpi => format!("{MCA_PREFIX}{}", ending.to_ascii_lowercase()),
        }
    }
}

/// The whole name of a setting such as `TRANSPORT`.
pub fn named(ending: &str) -> String {
    Dialect::current().name(ending)
}
