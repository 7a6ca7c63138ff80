//! The cards that testpmd opens when its command line names no device. Binding one to vfio-pci gives it away.

use std::io::ErrorKind;

use pollmode::driver::pci::Function;
use pollmode::{DeviceSpec, Result};

use crate::devices::Card;
use crate::host::Host;

/// The cards on vfio-pci that have a driver, less the `blocked` ones and those that cannot be opened. Each is logged.
pub fn cards(host: &Host, blocked: &[String]) -> Result<Vec<DeviceSpec>> {
    // A mistyped one must not leave its card to be opened.
    let address = |text: &String| Function::at(text.split(',').next().unwrap_or_default());
    let blocked = blocked
        .iter()
        .map(address)
        .collect::<Result<Vec<_>>>()
        .map_err(|error| error.about("-b"))?;
    let mut found = Vec::new();
    for card in Card::all(host).iter().filter(|card| card.is_on_vfio()) {
        let (address, Some(kind)) = (&card.address, card.kind) else { continue };
        if blocked.iter().any(|function| function.address() == address) {
            log::info!("skipping {address} (net_{kind}), which -b names");
            continue;
        }
        if let Some(obstacle) = obstacle(host, card) {
            log::warn!("skipping {address} (net_{kind}): {obstacle}");
        } else {
            log::info!("found {address} (net_{kind})");
            found.push(DeviceSpec::new(address));
        }
    }
    Ok(found)
}

fn obstacle(host: &Host, card: &Card) -> Option<String> {
    if card.is_unprotected {
        return Some(format!("it has no IOMMU; accept that with `{}`", card.opened_by()?));
    }
    let (file, error) = (card.group_file(), card.try_group(host).err()?);
    Some(if error.kind() == ErrorKind::ResourceBusy {
        format!("it is in use; `fuser /{file}` shows by what")
    } else {
        // A container sees the whole bus, and has the groups of only its own cards.
        format!("cannot open /{file}: {error}")
    })
}
