//! Settings: where each value comes from, and what it means. The table itself is `cvars/table.rs`.

mod devices;
mod dialect;
mod file;
mod interfaces;
mod list;
mod mxm;
mod names;
mod subnet;
mod value;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use devices::DeviceFilter;
pub use dialect::{Dialect, named};
pub use file::Place;
pub use interfaces::InterfaceFilter;
pub use names::spellings;
pub use subnet::Subnet;
use value::FromValue;
pub use value::{Kind, Value};

pub const PREFIX: &str = "MPIR_CVAR_NEMESIS_FERRY_";

/// One row of the table.
#[derive(Debug)]
pub struct Spec {
    pub name: &'static str,
    pub default: &'static str,
    pub kind: Kind,
    pub aliases: &'static [Alias],
    pub help: &'static str,
}

impl Spec {
    /// The name without its prefix, as in `TRANSPORT`.
    pub fn ending(&self) -> &'static str {
        &self.name[PREFIX.len()..]
    }
}

/// Another name for a setting. It counts where ferry's own name is unset.
#[derive(Debug)]
pub enum Alias {
    /// A control variable of the MXM netmod, which takes the same values.
    Cvar(&'static str),
    /// A variable of the MXM library, and what turns its value into ferry's.
    Mxm(&'static str, mxm::Translation),
}

impl Alias {
    pub fn name(&self) -> &'static str {
        let (Self::Cvar(name) | Self::Mxm(name, _)) = self;
        name
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportChoice {
    Auto,
    Verbs,
    Tcp,
}

macro_rules! settings {
    ($(#[doc = $help:literal] $field:ident: $type:ty = $name:literal, $default:literal, $kind:expr, $aliases:expr;)*) => {
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(#[doc = $help] pub $field: $type,)*
        }

        pub static SPECS: &[Spec] = {
            use {Alias::*, Kind::*};
            &[$(Spec {
                name: concat!("MPIR_CVAR_NEMESIS_FERRY_", $name),
                default: $default,
                kind: $kind,
                aliases: &$aliases,
                help: $help.trim_ascii(),
            }),*]
        };

        impl Settings {
            fn from_values<'a>(mut values: impl Iterator<Item = &'a Value>) -> Self {
                Self { $($field: FromValue::from_value(values.next().expect("a value for each row")),)* }
            }
        }
    };
}

include!("../../cvars/table.rs");

impl Default for Settings {
    fn default() -> Self {
        Config::read([]).settings().expect("defaults are valid")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadValue {
    pub place: Option<Box<Place>>,
    /// Empty if the value is a whole line, or a file.
    pub name: String,
    pub value: String,
    pub allowed: String,
}

impl std::error::Error for BadValue {}

impl std::fmt::Display for BadValue {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { place, name, value, allowed } = self;
        place.iter().try_for_each(|place| write!(out, "{place}: "))?;
        let equals = if name.is_empty() { "" } else { "=" };
        write!(out, "{name}{equals}{value:?} is not valid: expected {allowed}")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Default,
    File(Place),
    /// The environment variable of this name.
    Variable(String),
    /// MPI_T, or an MCA parameter.
    Host,
}

/// A setting as this process sees it.
#[derive(Clone, Debug)]
pub struct Entry {
    pub spec: &'static Spec,
    pub origin: Origin,
    /// The default, where `error` is set.
    pub value: Value,
    pub error: Option<BadValue>,
}

impl Entry {
    fn new(spec: &'static Spec) -> Self {
        let value = spec.kind.parse(spec.default).expect("defaults are valid");
        Self { spec, origin: Origin::Default, value, error: None }
    }

    fn read(spec: &'static Spec, variables: &BTreeMap<String, String>) -> Self {
        let mut entry = Self::new(spec);
        let own = Alias::Cvar(spec.name);
        let found = std::iter::once(&own).chain(spec.aliases).find_map(|alias| {
            let (name, text) = names::spellings(alias.name()).find_map(|name| {
                variables.get_key_value(&name).filter(|(_, text)| !value::tidy(text).is_empty())
            })?;
            Some((alias, name, text))
        });
        if let Some((alias, name, text)) = found {
            let translate = if let Alias::Mxm(_, translate) = alias { *translate } else { mxm::unchanged };
            entry.set(Origin::Variable(name.clone()), name, text, translate);
        }
        entry
    }

    fn set(&mut self, origin: Origin, name: &str, text: &str, translate: mxm::Translation) {
        let kind = &self.spec.kind;
        let parsed = translate(value::tidy(text))
            .map_err(String::from)
            .and_then(|own| kind.parse(&own).ok_or_else(|| kind.to_string()));
        let place = if let Origin::File(place) = &origin { Some(place.clone().into()) } else { None };
        self.origin = origin;
        self.error = match parsed {
            Ok(value) => {
                self.value = value;
                None
            }
            Err(allowed) => Some(BadValue { place, name: name.into(), value: text.into(), allowed }),
        };
    }

    /// Takes a value that the host was given, which outranks the environment.
    pub fn overwrite(&mut self, text: &str) {
        let text = if value::tidy(text).is_empty() { self.spec.default } else { text };
        self.set(Origin::Host, &named(self.spec.ending()), text, mxm::unchanged);
    }
}

/// The file of site defaults, and what was odd about it.
#[derive(Clone, Debug, Default)]
pub struct SiteFile {
    /// Where it was looked for.
    pub path: Option<PathBuf>,
    pub was_read: bool,
    pub warnings: Vec<String>,
    pub errors: Vec<BadValue>,
}

/// Every setting, in the table's order, and what was odd about the names beside them.
#[derive(Clone, Debug)]
pub struct Config {
    pub entries: Vec<Entry>,
    pub warnings: Vec<String>,
    pub file: SiteFile,
}

fn environment() -> BTreeMap<String, String> {
    let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value))).collect()
}

impl Config {
    /// The environment, and below it the site's defaults for the installation at this prefix.
    pub fn load(prefix: Option<&Path>) -> Self {
        let mut config = Self::read(environment());
        config.read_file(prefix);
        config
    }

    /// What a rank of the installation that this program belongs to would get.
    pub fn for_tool() -> Self {
        let program = std::env::current_exe().ok();
        let prefix = program.as_deref().and_then(|it| it.ancestors().nth(2));
        let variables = environment();
        let mut config = Self::read(variables.clone());
        if prefix.is_some_and(|it| it.join("lib/openmpi/mca_mtl_ferry.so").exists()) {
            for entry in &mut config.entries {
                let found = variables.get_key_value(&names::mca_variable(entry.spec));
                if let Some((name, text)) = found.filter(|(_, text)| !value::tidy(text).is_empty()) {
                    entry.set(Origin::Variable(name.clone()), name, text, mxm::unchanged);
                }
            }
        }
        config.read_file(prefix);
        config
    }

    pub fn read(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let variables: BTreeMap<_, _> = variables.into_iter().collect();
        Self {
            entries: SPECS.iter().map(|spec| Entry::read(spec, &variables)).collect(),
            warnings: names::warnings(variables.keys()),
            file: SiteFile::default(),
        }
    }

    /// Takes the file that `CONFIG` names now, or else the installation's own, in place of any that was read before.
    pub fn read_file(&mut self, prefix: Option<&Path>) {
        let from_file = self.entries.iter_mut().filter(|it| matches!(it.origin, Origin::File(_)));
        from_file.for_each(|entry| *entry = Entry::new(entry.spec));
        let chosen = String::from_value(&self.entries.last().expect("CONFIG is the last row").value);
        let path = match (chosen.as_str(), chosen.strip_prefix("~/").zip(std::env::home_dir())) {
            ("", _) => prefix.map(|it| it.join("etc/ferry.conf")),
            (_, Some((rest, home))) => Some(home.join(rest)),
            (chosen, None) => Some(chosen.into()),
        };
        self.file = SiteFile { path: path.clone(), ..SiteFile::default() };
        let Some(path) = path else { return };
        match file::read(&path) {
            Ok(text) => self.take_lines(&path, &text),
            // A program may have been copied to where its prefix is out of reach.
            Err(_) if chosen.is_empty() && !path.exists() => {}
            Err(error) => self.file.errors.push(BadValue {
                place: None,
                name: if chosen.is_empty() { String::new() } else { named("CONFIG") },
                value: path.to_string_lossy().into(),
                allowed: format!("a file of settings that can be read: {error}"),
            }),
        }
    }

    fn take_lines(&mut self, path: &Path, text: &str) {
        self.file.was_read = true;
        for (line, said) in file::lines(text) {
            let place = Place { path: path.into(), line };
            match said {
                Ok((name, text)) => self.take_line(place, name, text),
                Err(line) => self.file.errors.push(BadValue {
                    place: Some(place.into()),
                    name: String::new(),
                    value: line.chars().take(60).collect(),
                    allowed: "NAME = value, or a comment after #".into(),
                }),
            }
        }
    }

    fn take_line(&mut self, place: Place, name: &str, text: &str) {
        let (ending, warnings) = (names::ending_of(name), &mut self.file.warnings);
        let Some(entry) = self.entries.iter_mut().find(|it| it.spec.ending() == ending) else {
            return warnings.push(format!("{place}: {}", names::complaint(name)));
        };
        if matches!(entry.spec.kind, Kind::File) {
            return warnings.push(format!("{place}: {ending} is ignored, as one file cannot name another"));
        } else if value::tidy(text).is_empty() {
            return;
        }
        let mut new = Entry::new(entry.spec);
        new.set(Origin::File(place.clone()), &ending, text, mxm::unchanged);
        let outranked = match &entry.origin {
            Origin::Variable(_) | Origin::Host => new,
            Origin::File(earlier) if entry.error.is_none() && entry.value != new.value => {
                warnings
                    .push(format!("{place}: {ending} is set again, so line {} does not count", earlier.line));
                std::mem::replace(entry, new)
            }
            Origin::File(_) | Origin::Default => std::mem::replace(entry, new),
        };
        warnings.extend(outranked.error.map(|error| error.to_string()));
    }

    pub fn all_warnings(&self) -> impl Iterator<Item = &String> {
        self.warnings.iter().chain(&self.file.warnings)
    }

    pub fn errors(&self) -> impl Iterator<Item = &BadValue> {
        self.file.errors.iter().chain(self.entries.iter().filter_map(|entry| entry.error.as_ref()))
    }

    pub fn settings(&self) -> Result<Settings, BadValue> {
        self.errors().next().map_or_else(|| Ok(self.valid_settings()), |error| Err(error.clone()))
    }

    /// With a default in place of any value that is not valid.
    pub fn valid_settings(&self) -> Settings {
        Settings::from_values(self.entries.iter().map(|entry| &entry.value))
    }
}
