//! Settings: where each value comes from, and what it means. The table itself is `cvars/table.rs`.

mod devices;
mod dialect;
mod interfaces;
mod list;
mod mxm;
mod names;
mod subnet;
mod value;

use std::collections::BTreeMap;

pub use devices::DeviceFilter;
pub use dialect::{Dialect, named};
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

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value:?} is not valid: expected {allowed}")]
pub struct BadValue {
    pub name: String,
    pub value: String,
    pub allowed: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Default,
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
    fn read(spec: &'static Spec, variables: &BTreeMap<String, String>) -> Self {
        let value = spec.kind.parse(spec.default).expect("defaults are valid");
        let mut entry = Self { spec, origin: Origin::Default, value, error: None };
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
        self.origin = origin;
        self.error = match parsed {
            Ok(value) => {
                self.value = value;
                None
            }
            Err(allowed) => Some(BadValue { name: name.into(), value: text.into(), allowed }),
        };
    }

    /// Takes a value that the host was given, which outranks the environment.
    pub fn overwrite(&mut self, text: &str) {
        let text = if value::tidy(text).is_empty() { self.spec.default } else { text };
        self.set(Origin::Host, &named(self.spec.ending()), text, mxm::unchanged);
    }
}

/// Every setting, in the table's order, and what was odd about the names beside them.
#[derive(Clone, Debug)]
pub struct Config {
    pub entries: Vec<Entry>,
    pub warnings: Vec<String>,
}

impl Config {
    pub fn from_environment() -> Self {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::read(std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value))))
    }

    pub fn read(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let variables: BTreeMap<_, _> = variables.into_iter().collect();
        Self {
            entries: SPECS.iter().map(|spec| Entry::read(spec, &variables)).collect(),
            warnings: names::warnings(variables.keys()),
        }
    }

    pub fn settings(&self) -> Result<Settings, BadValue> {
        match self.entries.iter().find_map(|entry| entry.error.clone()) {
            Some(error) => Err(error),
            None => Ok(Settings::from_values(self.entries.iter().map(|entry| &entry.value))),
        }
    }
}
