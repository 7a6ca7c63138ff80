//! The members of bonds: finding their drivers, and keeping each to one bond.

use super::PortPlan;
use crate::base::error::refuse;
use crate::driver::{Arg, Args, Drivers, MemberPlan};
use crate::{DeviceSpec, Result};

/// The members of `bond`. There are none if it is any other device.
pub(super) fn plan(drivers: &Drivers, bond: &DeviceSpec) -> Result<Vec<MemberPlan>> {
    let plan = |given: DeviceSpec| {
        let name = given.name().to_owned();
        let Ok([device]) = <[_; 1]>::try_from(drivers.ports_of(given)?) else {
            return refuse(format!("the member `{name}` is not one device"), "name each alone");
        };
        let driver = drivers.find(&device)?;
        let name =
            name.strip_prefix(&format!("net_{}:", driver.name())).unwrap_or(&name).to_owned();
        if driver.arguments().contains(&Arg::MEMBER) {
            return refuse(format!("the member `{name}` is a bond"), "name its members instead");
        }
        let args = Args::check(driver.arguments(), &device).map_err(|error| error.about(&name))?;
        Ok(MemberPlan { name, device, driver, args })
    };
    bond.members().map(plan).collect()
}

/// Refuses a member that is also a port, or a member twice. Each frame would arrive twice.
pub(crate) fn check_unshared(ports: &[PortPlan]) -> Result<()> {
    let open = || ports.iter().filter(|port| !port.is_closed);
    let mut seen: Vec<_> = open().map(|port| (&port.name, &port.device, &port.args)).collect();
    for MemberPlan { name, device, driver, args } in open().flat_map(|port| &port.args.members) {
        // A driver's required arguments are those that identify the device.
        let naming: Vec<_> = driver.arguments().iter().filter(|arg| arg.required).collect();
        let is_same = |other: &Args| {
            !naming.is_empty() && naming.iter().all(|arg| other.text(arg) == args.text(arg))
        };
        let twin =
            seen.iter().find(|(_, other, its)| other.name() == device.name() || is_same(its));
        if let Some((other, ..)) = twin {
            let cause = format!("the member `{name}` is the same device as `{other}`");
            return refuse(cause, "use it once");
        }
        seen.push((name, device, args));
    }
    Ok(())
}
