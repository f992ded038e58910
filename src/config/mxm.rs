//! Turns values of the MXM library's variables into ferry's.

/// Gives ferry's value, or what the MXM variable allows.
pub type Translation = fn(&str) -> Result<String, &'static str>;

pub fn unchanged(text: &str) -> Result<String, &'static str> {
    Ok(text.into())
}

fn words(text: &str) -> Vec<String> {
    text.split([',', ' ']).filter(|word| !word.is_empty()).map(str::to_ascii_lowercase).collect()
}

/// `self` and `shm` say nothing about the network.
pub fn transport(text: &str) -> Result<String, &'static str> {
    let mut choice = "auto";
    for word in words(text) {
        match word.as_str() {
            "rc" | "dc" | "ud" => choice = "verbs",
            "self" | "shm" | "oob" => {}
            _ => return Err("a list of self, shm, rc, dc and ud"),
        }
    }
    Ok(choice.into())
}

/// `ud` without `rc` means datagrams alone.
pub fn queue_pairs(text: &str) -> Result<String, &'static str> {
    let has = |wanted: &str| words(text).iter().any(|word| word == wanted);
    transport(text).map(|_| (if has("ud") && !has("rc") { "0" } else { "64" }).into())
}

/// MXM takes allocators in order of preference.
pub fn hugepage(text: &str) -> Result<String, &'static str> {
    let wanted = words(text).iter().any(|allocator| allocator.starts_with("huge"));
    Ok((if wanted { "on" } else { "off" }).into())
}

pub fn log_level(text: &str) -> Result<String, &'static str> {
    let level = match text.to_ascii_lowercase().as_str() {
        "fatal" | "error" => "error",
        "warn" | "warning" => "warn",
        "info" => "info",
        "debug" => "debug",
        "trace" | "req" | "data" | "async" | "func" | "poll" => "trace",
        _ => return Err("one of fatal, error, warn, info, debug, trace, req, data, async, func, poll"),
    };
    Ok(level.into())
}
