//! The `DEVICES` list.

/// Which ports may be used: those that some entry names (all, if none does) and that no `^` entry names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceFilter {
    included: Vec<Pattern>,
    excluded: Vec<Pattern>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Pattern {
    /// A final `*` stands for any ending.
    device: String,
    port: Option<u8>,
}

impl Pattern {
    fn parse(text: &str) -> Option<Self> {
        let (device, port) = match text.split_once(':') {
            // UCX's word for every device.
            None if text.eq_ignore_ascii_case("all") => ("*", None),
            None => (text, None),
            Some((device, "*")) => (device, None),
            Some((device, port)) => (device, Some(port.parse().ok().filter(|&port| port > 0)?)),
        };
        let stem = device.strip_suffix('*').unwrap_or(device);
        let valid =
            !device.is_empty() && stem.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        valid.then(|| Self { device: device.to_ascii_lowercase(), port })
    }

    fn matches(&self, device: &str, port: u8) -> bool {
        let device = device.to_ascii_lowercase();
        let named =
            self.device.strip_suffix('*').map_or(device == self.device, |stem| device.starts_with(stem));
        named && self.port.is_none_or(|wanted| wanted == port)
    }
}

impl DeviceFilter {
    pub fn parse(text: &str) -> Option<Self> {
        let mut filter = Self::default();
        let mut excluding = false;
        for word in text.split([',', ';', ' ', '\t']).filter(|word| !word.is_empty()) {
            // As in UCX and Open MPI, "^a,b" excludes both.
            excluding |= word.starts_with('^');
            let list = if excluding { &mut filter.excluded } else { &mut filter.included };
            list.push(Pattern::parse(word.strip_prefix('^').unwrap_or(word))?);
        }
        Some(filter)
    }

    pub fn allows(&self, device: &str, port: u8) -> bool {
        let any = |list: &[Pattern]| list.iter().any(|pattern| pattern.matches(device, port));
        (self.included.is_empty() || any(&self.included)) && !any(&self.excluded)
    }

    /// Whether the user asked for particular devices, and so expects there to be one.
    pub fn names_devices(&self) -> bool {
        !self.included.is_empty()
    }
}
