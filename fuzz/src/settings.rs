//! Any text, as the value of a setting and as the name of a variable.

use ferry::config::{Config, PREFIX, SPECS};

/// The first byte picks a name. What follows a `=` in the rest is taken for a misspelt name's ending.
pub fn check(input: &[u8]) {
    let Some((&choice, text)) = input.split_first() else { return };
    let text = String::from_utf8_lossy(text).into_owned();
    for kind in SPECS.iter().map(|spec| &spec.kind) {
        if let Some(value) = kind.parse(&text) {
            assert_eq!(kind.parse(&kind.show(&value)).as_ref(), Some(&value), "{text:?} as {kind}");
        }
    }

    let names = SPECS.iter().flat_map(|spec| spec.aliases.iter().map(|it| it.name()).chain([spec.name]));
    let name = names.cycle().nth(choice.into()).unwrap();
    let misspelt = text.split_once('=').map(|(_, ending)| (format!("{PREFIX}?{ending}"), String::new()));
    let warnings = usize::from(misspelt.is_some());
    let config = Config::read(misspelt.into_iter().chain([(name.into(), text.clone())]));
    assert_eq!(config.warnings.len(), warnings);
    match config.settings() {
        Ok(settings) => assert!(settings.requests > 0 && settings.credits > 0),
        Err(bad) => assert!(bad.name == name && bad.value == text && !bad.allowed.is_empty(), "{bad}"),
    }
}
