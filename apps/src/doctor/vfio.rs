//! Cards that pollmode drives itself, and whether they can be handed over from the kernel.

use super::{Finding, Host};
use crate::devices::Card;

fn check(card: &Card, kind: &str) -> Finding {
    let address = &card.address;
    let fact =
        format!("{address} ({kind}) is bound to {}", card.driver.as_deref().unwrap_or("no driver"));
    if card.is_on_vfio() {
        Finding::good(format!(
            "{fact}, and can be used with `{}`",
            card.opened_by().unwrap_or_default()
        ))
    } else if let Some(usage) = &card.usage {
        let instead =
            card.opened_by().map(|flags| format!(", and use `{flags}`")).unwrap_or_default();
        Finding::bad(
            format!("{fact}, and the host is using it: {usage}"),
            format!("leave it{instead}; handing it over would cut all that runs on it, SSH too"),
        )
    } else if !card.can_have_vfio {
        Finding::bad(format!("{fact}, and has no IOMMU"), Card::TO_GET_IOMMU)
    } else {
        Finding::bad(fact, format!("to hand it over: sudo pollmode devices bind {address}"))
    }
}

pub fn cards(host: &Host) -> Vec<Finding> {
    let findings =
        Card::all(host).iter().filter_map(|card| Some(check(card, card.kind?))).collect();
    super::devices::or_none(findings, "none")
}
