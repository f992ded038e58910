//! Describes the settings and the counters to the host, which shows them through MPI_T or as MCA parameters.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::sync::Mutex;

use once_cell::sync::Lazy;

use super::state::{self, RUNTIME, lock};
use super::types::{c_text, text};
use crate::config::{Alias, Config, Dialect, Kind, SPECS, Spec, Value};
use crate::runtime::{counters, guarded};
use crate::stats::VARIABLES;

/// Read when MPI_T starts, and used up by `ferry_init`.
static CONFIG: Mutex<Option<Config>> = Mutex::new(None);
static PREFIX: Mutex<Option<PathBuf>> = Mutex::new(None);

struct Control {
    row: usize,
    name: CString,
    help: CString,
}

/// Each setting under each of its control variables' names. MPI_T keeps the pointers for good.
static CONTROLS: Lazy<Vec<Control>> = Lazy::new(|| {
    let rows = SPECS.iter().enumerate().flat_map(|(row, spec)| {
        let aliases = spec.aliases.iter().filter(|alias| matches!(alias, Alias::Cvar(_))).map(Alias::name);
        [spec.name].into_iter().chain(aliases).map(move |name| Control {
            row,
            name: c_text(name),
            help: c_text(&help(spec)),
        })
    });
    rows.collect()
});

/// Each setting's name, help and default, as an MCA parameter.
static PARAMETERS: Lazy<Vec<[CString; 3]>> = Lazy::new(|| {
    let texts = |spec: &Spec| [&spec.ending().to_ascii_lowercase(), &help(spec), spec.default].map(c_text);
    SPECS.iter().map(texts).collect()
});

fn help(spec: &Spec) -> String {
    format!("{} Allowed: {}.", spec.help, spec.kind)
}

#[repr(C)]
pub enum FerryType {
    Int,
    Size,
    Text,
}

#[repr(C)]
pub struct FerrySetting {
    /// Names with the same row are the same variable.
    pub row: usize,
    pub name: *const c_char,
    pub help: *const c_char,
    pub kind: FerryType,
    /// The value, from the environment or by default. `text` is good until the next call.
    pub number: i64,
    pub text: *const c_char,
}

/// A setting for a host that keeps it as text. The name has no prefix.
#[repr(C)]
pub struct FerryParameter {
    pub name: *const c_char,
    pub help: *const c_char,
    pub initial: *const c_char,
}

#[repr(C)]
pub struct FerryCounter {
    pub name: *const c_char,
    pub help: *const c_char,
    pub is_level: bool,
}

fn load_config() -> Config {
    Config::load(lock(&PREFIX).as_deref())
}

pub(super) fn take_config() -> Config {
    lock(&CONFIG).take().unwrap_or_else(load_config)
}

fn with_config<R>(work: impl FnOnce(&mut Config) -> Option<R>) -> Option<R> {
    guarded(|| work(lock(&CONFIG).get_or_insert_with(load_config))).ok()?
}

/// Says where ferry is installed, and so where the site's defaults are. Call it before any setting is read.
///
/// # Safety
/// `prefix` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_set_prefix(prefix: *const c_char) {
    // SAFETY: the caller's promise.
    *lock(&PREFIX) = unsafe { text(prefix) }.map(PathBuf::from);
}

/// Describes one control variable. False past the last.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_setting(index: usize, out: &mut MaybeUninit<FerrySetting>) -> bool {
    let described = with_config(|config| {
        let Control { row, name, help } = CONTROLS.get(index)?;
        let (kind, number, text) = match &config.entries[*row].value {
            Value::Int(number) => (FerryType::Int, (*number).into(), std::ptr::null()),
            Value::Size(size) => (FerryType::Size, *size as i64, std::ptr::null()),
            Value::Text(text) => (FerryType::Text, 0, state::set_message(text)),
        };
        Some(FerrySetting { row: *row, name: name.as_ptr(), help: help.as_ptr(), kind, number, text })
    });
    described.map(|setting| out.write(setting)).is_some()
}

/// Has messages name settings as MCA parameters. Call it first.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_speak_open_mpi() {
    Dialect::OpenMpi.adopt();
}

/// Describes the setting of one row. False past the last.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_parameter(row: usize, out: &mut MaybeUninit<FerryParameter>) -> bool {
    let texts = PARAMETERS.get(row).map(|texts| texts.each_ref().map(|text| text.as_ptr()));
    texts.map(|[name, help, initial]| out.write(FerryParameter { name, help, initial })).is_some()
}

/// Takes a value that the host was given. If it is bad, `ferry_init` says so.
///
/// # Safety
/// `value` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_overwrite_setting(row: usize, value: *const c_char) {
    // SAFETY: the caller's promise.
    let value = unsafe { text(value) };
    with_config(|config| {
        config.entries.get_mut(row)?.overwrite(&value?);
        matches!(SPECS[row].kind, Kind::File).then(|| config.read_file(lock(&PREFIX).as_deref()))
    });
}

/// Describes one performance variable. False past the last.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_counter(index: usize, out: &mut MaybeUninit<FerryCounter>) -> bool {
    let counter = VARIABLES.get(index);
    counter
        .map(|it| {
            out.write(FerryCounter { name: it.name.as_ptr(), help: it.help.as_ptr(), is_level: it.is_level })
        })
        .is_some()
}

/// Any thread or signal handler may call this, at any time. While the host is inside ferry, the value may be
/// as old as the read before.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_read_counter(index: usize) -> u64 {
    counters::read(index, || _ = RUNTIME.try_with(|it| it.publish_counters()))
}
