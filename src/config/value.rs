//! Reads values as people type them.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{DeviceFilter, InterfaceFilter, TransportChoice};

/// What a setting accepts. Its `Display` says so in words.
#[derive(Debug)]
pub enum Kind {
    Flag,
    FlagOrAuto,
    Number(RangeInclusive<i32>),
    NumberOrAuto(RangeInclusive<i32>),
    /// These three take `unlimited` for the end of their range.
    Limit(RangeInclusive<i32>),
    Size(RangeInclusive<u64>),
    Seconds(RangeInclusive<i32>),
    SecondsOrOff,
    TimeOrAuto,
    Choice(&'static [&'static str]),
    Devices,
    Interfaces,
    LogFilter,
    File,
}

/// A valid value, in the form that MPI_T shows: flags are 0 or 1, and `auto` is -1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Int(i32),
    Size(u64),
    Text(String),
}

const AUTO: i32 = -1;
const UNLIMITED: [&str; 4] = ["unlimited", "infinite", "infinity", "inf"];
const UNITS: [&str; 5] = ["", "KiB", "MiB", "GiB", "TiB"];

/// Drops what job scripts leave around a value: blanks, a carriage return, a byte-order mark, quotes.
pub(super) fn tidy(text: &str) -> &str {
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let unquoted = ['"', '\''].iter().find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote));
    unquoted.unwrap_or(text).trim()
}

impl Kind {
    pub fn parse(&self, text: &str) -> Option<Value> {
        let text = tidy(text);
        let lower = text.to_ascii_lowercase();
        let is_unlimited = UNLIMITED.contains(&lower.as_str());
        match self {
            Self::Limit(range) | Self::Seconds(range) if is_unlimited => Some(Value::Int(*range.end())),
            Self::Size(range) if is_unlimited => Some(Value::Size(*range.end())),
            Self::TimeOrAuto if is_unlimited => Some(Value::Text("auto".into())),
            Self::SecondsOrOff if is_unlimited || Self::Flag.parse(text) == Some(Value::Int(0)) => {
                Some(Value::Int(0))
            }
            Self::FlagOrAuto | Self::NumberOrAuto(_) if lower == "auto" || lower == "-1" => {
                Some(Value::Int(AUTO))
            }
            Self::Flag | Self::FlagOrAuto => match lower.as_str() {
                "1" | "on" | "true" | "yes" | "y" | "enable" | "enabled" => Some(Value::Int(1)),
                "0" | "off" | "false" | "no" | "n" | "disable" | "disabled" => Some(Value::Int(0)),
                _ => None,
            },
            Self::Number(range) | Self::NumberOrAuto(range) | Self::Limit(range) => {
                quantity(&lower)?.try_into().ok().filter(|number| range.contains(number)).map(Value::Int)
            }
            Self::Size(range) => quantity(&lower).filter(|size| range.contains(size)).map(Value::Size),
            Self::Seconds(range) => seconds(&lower).filter(|seconds| range.contains(seconds)).map(Value::Int),
            Self::SecondsOrOff => seconds(&lower).map(Value::Int),
            Self::TimeOrAuto => (lower == "auto" || time(&lower).is_some()).then_some(Value::Text(lower)),
            Self::Choice(choices) => choices.contains(&lower.as_str()).then_some(Value::Text(lower)),
            Self::Devices => DeviceFilter::parse(text).map(|_| Value::Text(text.into())),
            Self::Interfaces => InterfaceFilter::parse(text).map(|_| Value::Text(text.into())),
            Self::LogFilter => log_filter(&lower).map(Value::Text),
            Self::File => (tidy(text) == text).then(|| Value::Text(text.into())),
        }
    }

    /// A value as one would write it.
    pub fn show(&self, value: &Value) -> String {
        match (self, value) {
            (Self::FlagOrAuto | Self::NumberOrAuto(_), Value::Int(AUTO)) => "auto".into(),
            (Self::Flag | Self::FlagOrAuto, Value::Int(flag)) => {
                (if *flag == 0 { "off" } else { "on" }).into()
            }
            (Self::SecondsOrOff, Value::Int(0)) => "off".into(),
            (_, Value::Int(number)) => number.to_string(),
            (_, Value::Size(size)) => show_size(*size),
            (_, Value::Text(text)) => text.clone(),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag => write!(out, "on or off (also 1/0, true/false, yes/no)"),
            Self::FlagOrAuto => write!(out, "auto, {}", Self::Flag),
            Self::Number(range) => write!(out, "a number from {} to {}", range.start(), range.end()),
            Self::NumberOrAuto(range) => write!(out, "auto, or {}", Self::Number(range.clone())),
            Self::Limit(range) => write!(out, "{}, or unlimited", Self::Number(range.clone())),
            Self::Seconds(range) => {
                write!(
                    out,
                    "from {} to {} seconds, as in 30, 30s or 2min, or unlimited",
                    range.start(),
                    range.end()
                )
            }
            Self::SecondsOrOff => write!(out, "off, or a time, as in 30, 30s or 2min"),
            Self::File => write!(out, "the path of a file"),
            Self::Size(range) => {
                write!(
                    out,
                    "a size from {} to {}, as in 64k or 64KiB, or unlimited",
                    range.start(),
                    show_size(*range.end())
                )
            }
            Self::TimeOrAuto => write!(out, "auto, or a time with its unit, as in 50us or 2ms"),
            Self::Choice(choices) => write!(out, "one of {}", choices.join(", ")),
            Self::Devices => write!(out, "a list of DEVICE or DEVICE:PORT, with ^ before those to exclude"),
            Self::Interfaces => {
                write!(out, "a list of interfaces or subnets, with ^ before those to exclude")
            }
            Self::LogFilter => {
                write!(out, "off, error, warn, info, debug or trace, or a list of MODULE=LEVEL")
            }
        }
    }
}

fn show_size(size: u64) -> String {
    let power = if size == 0 { 0 } else { (size.trailing_zeros() as usize / 10).min(UNITS.len() - 1) };
    format!("{}{}", size >> (10 * power), UNITS[power])
}

/// Reads `4096`, `0x1000`, `4k`, `4 kib` or `0.5mb`. Every unit is a power of 1024.
fn quantity(text: &str) -> Option<u64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    if let Some(digits) = text.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok();
    }
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let power = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 1,
        "m" | "mb" | "mi" | "mib" => 2,
        "g" | "gb" | "gi" | "gib" => 3,
        "t" | "tb" | "ti" | "tib" => 4,
        _ => return None,
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    // Without a unit, "1.000" may mean one or a thousand.
    if power == 0 && number.contains('.') {
        return None;
    }
    let scaled = format!("{whole}{fraction}").parse::<u64>().ok()?.checked_mul(1 << (10 * power))?;
    Some(scaled / 10u64.checked_pow(fraction.len().try_into().ok()?)?)
}

/// Keyboards have two signs for a millionth.
fn time(text: &str) -> Option<Duration> {
    humantime::parse_duration(&text.to_lowercase().replace(['µ', 'μ'], "u")).ok()
}

/// A number with no unit is in seconds, and a part of one counts as a whole.
fn seconds(text: &str) -> Option<i32> {
    let whole = time(text).map(|time| time.as_nanos().div_ceil(1_000_000_000));
    whole.or_else(|| quantity(text).map(u128::from))?.try_into().ok()
}

/// env_logger takes any unknown word for a module's name, so a misspelt level would silence every message.
fn log_filter(text: &str) -> Option<String> {
    let is_level = |word: &str| word.parse::<log::LevelFilter>().is_ok();
    let is_module = |word: &str| word == "ferry" || word.starts_with("ferry::");
    let filter = text.replace(' ', "").replace("warning", "warn");
    let valid = filter.split_terminator(',').all(|directive| match directive.split_once('=') {
        Some((module, level)) => is_module(module) && is_level(level),
        None => is_module(directive) || is_level(directive),
    });
    valid.then_some(filter)
}

/// A field of `Settings`. The table pairs each type with a kind whose values fit it.
pub(super) trait FromValue {
    fn from_value(value: &Value) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Self {
                let fitted = match *value {
                    Value::Int(number) => number.try_into().ok(),
                    Value::Size(size) => size.try_into().ok(),
                    Value::Text(_) => None,
                };
                fitted.expect("the range fits the field")
            }
        }
    )*};
}
integers!(u8, u16, u32, usize);

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: &Value) -> Self {
        (*value != Value::Int(AUTO)).then(|| T::from_value(value))
    }
}

impl FromValue for Option<Duration> {
    fn from_value(value: &Value) -> Self {
        time(&String::from_value(value))
    }
}

impl FromValue for bool {
    fn from_value(value: &Value) -> Self {
        *value != Value::Int(0)
    }
}

impl FromValue for String {
    fn from_value(value: &Value) -> Self {
        let Value::Text(text) = value else { unreachable!("a text field has a text kind") };
        text.clone()
    }
}

impl FromValue for DeviceFilter {
    fn from_value(value: &Value) -> Self {
        Self::parse(&String::from_value(value)).expect("checked when it was read")
    }
}

impl FromValue for InterfaceFilter {
    fn from_value(value: &Value) -> Self {
        Self::parse(&String::from_value(value)).expect("checked when it was read")
    }
}

impl FromValue for TransportChoice {
    fn from_value(value: &Value) -> Self {
        match String::from_value(value).as_str() {
            "verbs" => Self::Verbs,
            "tcp" => Self::Tcp,
            _ => Self::Auto,
        }
    }
}
