//! MPICH's variables for sockets. In a job MPICH reads them; for ferry's tools they are read here as it does.

use super::address::{HostList, Wish, Wishes};
use crate::config::spellings;

// Each setting's names, the one that wins first.
const INTERFACE: &[&str] = &["MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE", "MPIR_CVAR_NETWORK_IFACE"];
const HOST_NAME: &[&str] = &["MPIR_CVAR_CH3_INTERFACE_HOSTNAME", "MPIR_CVAR_INTERFACE_HOSTNAME"];
const PORT_RANGE: &[&str] = &["MPIR_CVAR_CH3_PORT_RANGE", "MPIR_CVAR_PORT_RANGE", "MPIR_CVAR_PORTRANGE"];

pub fn wishes() -> Result<Wishes, String> {
    let word = |names| variable(names).map(|(_, text)| text.trim().to_owned()).filter(|it| !it.is_empty());
    let count = |name| word(name).and_then(|text| text.parse().ok()).unwrap_or(0);
    Ok(Wishes {
        interface: Wish { name: INTERFACE[0].into(), value: word(INTERFACE) },
        host_name: word(HOST_NAME),
        host_list: HostList::new(count(&["MPI_LOCALNRANKS"]), count(&["PMI_SIZE"])),
        ports: Wish { name: PORT_RANGE[0].into(), value: port_range()? },
    })
}

/// The name and value of the first spelling that is set.
pub fn variable(names: &[&str]) -> Option<(String, String)> {
    let read = |name| std::env::var_os(&name).map(|value| (name, value.to_string_lossy().into_owned()));
    names.iter().flat_map(|name| spellings(name)).find_map(read)
}

/// As strict as MPICH, which would stop `MPI_Init`: digits and a colon, and a missing number is 0.
fn port_range() -> Result<(i32, i32), String> {
    let Some((name, text)) = variable(PORT_RANGE) else { return Ok((0, 0)) };
    let range = text.trim_start();
    let (low, high) = range.split_once(':').unwrap_or((range, ""));
    let number = |digits| format!("0{digits}").parse().ok();
    number(low).zip(number(high)).ok_or_else(|| format!("{name}={text:?} is not valid: expected LOW:HIGH"))
}
