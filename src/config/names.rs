//! The names that settings answer to, and warnings about those that look like one and are not.

use super::{Dialect, SPECS, Spec, named};

/// MPICH reads each control variable under these prefixes. The first one that is set wins.
const PREFIXES: [&str; 3] = ["MPIR_CVAR_", "MPIR_PARAM_", "MPICH_"];

/// How `mpirun` hands an MCA parameter to a rank.
const MCA_VARIABLE: &str = "OMPI_MCA_";

pub fn spellings(name: &str) -> impl Iterator<Item = String> {
    let all = match name.strip_prefix(PREFIXES[0]) {
        Some(stem) => PREFIXES.map(|prefix| format!("{prefix}{stem}")).to_vec(),
        None => vec![name.into()],
    };
    all.into_iter()
}

fn is_known(name: &str) -> bool {
    let names =
        SPECS.iter().flat_map(|spec| spec.aliases.iter().map(|alias| alias.name()).chain([spec.name]));
    let parameters = SPECS.iter().map(|spec| format!("{MCA_VARIABLE}{}", named(spec.ending())));
    names.flat_map(spellings).chain(parameters).any(|known| known == name)
}

fn is_mxm(name: &str) -> bool {
    name.starts_with("MXM_") || name.contains("_NEMESIS_MXM_")
}

fn is_meant_for_host(name: &str) -> bool {
    name.starts_with("MPI") || (Dialect::current() == Dialect::OpenMpi && name.starts_with(MCA_VARIABLE))
}

/// A name in a file, as the table spells it. Any prefix that the setting has elsewhere may come with it.
pub fn ending_of(name: &str) -> String {
    let upper = name.to_ascii_uppercase().replace(['-', ' '], "_");
    upper.rsplit_once("FERRY_").map_or(upper.as_str(), |(_, ending)| ending).into()
}

/// Why a name in a file sets nothing.
pub fn complaint(name: &str) -> String {
    let (upper, shown) = (name.to_ascii_uppercase(), name.escape_debug());
    let is_alias = |spec: &&Spec| spec.aliases.iter().any(|it| spellings(it.name()).any(|it| it == upper));
    let own_names = Vec::from_iter(SPECS.iter().filter(is_alias).map(Spec::ending));
    let is_foreign = ["MPI", "OMPI_", "HYDRA_"].iter().any(|prefix| upper.starts_with(prefix));
    if !own_names.is_empty() {
        format!("{shown} counts only in the environment: here, set {}", own_names.join(" or "))
    } else if is_mxm(&upper) {
        format!("{shown} is ignored, as ferry has nothing like it")
    } else if is_foreign && !upper.contains("FERRY") {
        format!("{shown} is not one of ferry's settings: set it in the environment")
    } else {
        format!("{shown} is not a setting. Did you mean {}?", nearest(&ending_of(name)))
    }
}

fn nearest(ending: &str) -> &'static str {
    let likeness = |other: &str| strsim::jaro_winkler(ending, other);
    let endings = SPECS.iter().map(Spec::ending);
    endings.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).expect("the table has rows")
}

/// For a setting's name with too little before it, as in `FERRY_TRANSPORT`. Other programs have such names too.
fn shortened(upper: &str) -> Option<&str> {
    let prefixes = ["FERRY_", "NEMESIS_FERRY_", "MTL_FERRY_"];
    let ending = prefixes.iter().find_map(|prefix| upper.strip_prefix(prefix))?;
    (strsim::damerau_levenshtein(ending, nearest(ending)) <= 1).then_some(ending)
}

/// The variable that holds a setting's MCA parameter.
pub fn mca_variable(spec: &Spec) -> String {
    format!("{MCA_VARIABLE}{}", Dialect::OpenMpi.name(spec.ending()))
}

pub fn warnings<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut ignored = Vec::new();
    for name in names {
        let upper = name.to_ascii_uppercase();
        let ending =
            upper.split_once("_FERRY_").filter(|_| is_meant_for_host(&upper)).map(|(_, ending)| ending);
        let ending = ending.or_else(|| shortened(&upper));
        if (!is_mxm(name) && ending.is_none()) || is_known(name) {
            continue;
        }
        match ending {
            Some(ending) => {
                let name = name.strip_prefix(MCA_VARIABLE).unwrap_or(name).escape_debug();
                warnings.push(format!("{name} is not a setting. Did you mean {}?", named(nearest(ending))))
            }
            None => ignored.push(name.as_str()),
        }
    }
    if !ignored.is_empty() {
        warnings.push(format!("ignored, as ferry has nothing like them: {}", ignored.join(", ")));
    }
    warnings
}
