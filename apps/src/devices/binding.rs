//! Moving a card between the kernel's driver and vfio-pci.

use std::fs;
use std::io::ErrorKind;
use std::process::Command;

use pollmode::{Error, Result};

use super::card::{Card, FOLDER, VFIO};
use crate::host::Host;

fn refusal(card: &Card, cause: &str, remedy: &str) -> Error {
    Error::runtime(format!("{} {cause}", card.address)).with_remedy(remedy)
}

pub fn bind(host: &Host, card: &Card, is_forced: bool) -> Result<()> {
    const FORCE: &str = "add --force to hand it over all the same";
    if card.is_on_vfio() {
        return Ok(());
    } else if !card.can_have_vfio {
        return Err(refusal(card, "has no IOMMU", Card::TO_GET_IOMMU));
    } else if !is_forced {
        if let Some(usage) = &card.usage {
            let cause = format!(
                "is in use: {usage}, and handing it over would cut all that runs on it, SSH too"
            );
            return Err(refusal(card, &cause, &format!("change that first, or {FORCE}")));
        } else if card.kind.is_none() {
            let instead = card
                .opened_by()
                .map(|flags| format!("open it with `{flags}`, or "))
                .unwrap_or_default();
            return Err(refusal(
                card,
                "is not a card that pollmode drives over VFIO",
                &format!("{instead}{FORCE}"),
            ));
        }
    }
    let is_loaded = || host.0.join("sys/bus/pci/drivers").join(VFIO).exists();
    if !is_loaded() && (Command::new("modprobe").arg(VFIO).status().is_err() || !is_loaded()) {
        return Err(Error::runtime("the kernel has no vfio-pci loaded")
            .with_remedy("run `sudo modprobe vfio-pci`"));
    }
    match rebind(host, card, VFIO) {
        Ok(Some(driver)) if driver == VFIO => Ok(()),
        outcome => {
            // Undo it as far as it went. Without a driver the card would be of no use to anyone.
            let _ =
                fs::write(host.0.join(format!("{FOLDER}/{}/driver_override", card.address)), "\n");
            if host.link(format!("{FOLDER}/{}/driver", card.address)).is_none() {
                let _ = rebind(host, card, "");
            }
            outcome.and(Err(refusal(card, "was refused by vfio-pci", "`dmesg` says why")))
        }
    }
}

pub fn unbind(host: &Host, card: &Card) -> Result<()> {
    if card.driver.is_some() && !card.is_on_vfio() {
        return Ok(());
    }
    // The kernel would wait until the card's user lets go.
    if card.try_group(host).is_err_and(|error| error.kind() == ErrorKind::ResourceBusy) {
        let remedy = format!("stop what has it; `fuser /{}` shows that", card.group_file());
        return Err(refusal(card, "is open, or another in its IOMMU group is", &remedy));
    }
    // The kernel does not load a module for a card that is probed again. Whether this worked shows below.
    let alias = host.text(format!("{FOLDER}/{}/modalias", card.address));
    let _ = Command::new("modprobe").args(["--quiet", &alias]).status();
    let orphaned =
        || refusal(card, "now has no driver", "load its driver's module, and look at `dmesg`");
    rebind(host, card, "")?.map(drop).ok_or_else(orphaned)
}

/// Has the kernel give the card to `driver`, or if that is empty, to its usual one. Returns the one that took it.
fn rebind(host: &Host, card: &Card, driver: &str) -> Result<Option<String>> {
    let write = |file: &str, text: &str| {
        fs::write(host.0.join(file), format!("{text}\n")).map_err(|error| {
            let remedy = if error.kind() == ErrorKind::PermissionDenied {
                "run it as root"
            } else {
                "`dmesg` may say why"
            };
            Error::runtime(format!("cannot write /{file}: {error}")).with_remedy(remedy)
        })
    };
    let folder = format!("{FOLDER}/{}", card.address);
    let current = || host.link(format!("{folder}/driver"));
    write(&format!("{folder}/driver_override"), driver)?;
    if current().is_some() {
        write(&format!("{folder}/driver/unbind"), &card.address)?;
    }
    write("sys/bus/pci/drivers_probe", &card.address).map(|()| current())
}
