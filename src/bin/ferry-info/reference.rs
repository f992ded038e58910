//! The page docs/settings.md: `reference.md`, with its two tables filled in from the code.

use ferry::config::{SPECS, Spec};
use ferry::stats::{VARIABLES, Variable};

pub fn markdown() -> String {
    include_str!("reference.md")
        .replace("{settings}\n", &SPECS.iter().map(setting).collect::<String>())
        .replace("{variables}\n", &VARIABLES.iter().map(variable).collect::<String>())
}

fn setting(spec: &Spec) -> String {
    let default = if spec.default.is_empty() { "empty".into() } else { format!("`{}`", spec.default) };
    let aliases: Vec<_> = spec.aliases.iter().map(|alias| format!("`{}`", alias.name())).collect();
    let also = if aliases.is_empty() { String::new() } else { format!(" Also {}.", aliases.join(", ")) };
    format!("| `{}` | {default} | {} | {}{also} |\n", spec.ending(), spec.kind, spec.help)
}

fn variable(variable: &Variable) -> String {
    let class = if variable.is_level { "level" } else { "counter" };
    let (name, help) = (variable.name.to_string_lossy(), variable.help.to_string_lossy());
    format!("| `{name}` | {class} | {} |\n", help.trim())
}
