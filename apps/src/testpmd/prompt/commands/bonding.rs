//! Making bonds, and changing them.

use pollmode::{DeviceSpec, Phase, Port, PortId};

use super::{Arguments, CommandError, CommandResult, Session, port, port_by_id, ports, reply};
use crate::testpmd::{bonds, display};

/// The bond that the line names, and its device.
fn bond(session: &Session<'_>, args: &Arguments<'_>) -> Result<(Port, DeviceSpec), CommandError> {
    let port = port(session, args)?;
    if port.bond().is_none() {
        let headline = format!("\tFailed to get bonding mode for port = {}", port.id());
        return Err(CommandError::new(headline, "it is not a bond").at(args.span("PORT")));
    }
    let device = session.runtime.config().ports.swap_remove(port.id()).0;
    Ok((port, device))
}

/// The member of `bond` that the line names.
fn member(
    session: &Session<'_>,
    bond: &DeviceSpec,
    args: &Arguments<'_>,
) -> Result<(PortId, DeviceSpec), CommandError> {
    let with_id = |member: DeviceSpec| {
        let id = bonds::holder_of(&session.runtime, member.name())?.id();
        (id as u64 == args.number("MEMBER")).then_some((id, member))
    };
    bond.members().find_map(with_id).ok_or_else(|| {
        let headline = format!("Invalid port {}", args.number("MEMBER"));
        CommandError::new(headline, "it is not a member of that bond").at(args.span("MEMBER"))
    })
}

fn replace_device(session: &mut Session<'_>, port: PortId, device: DeviceSpec) -> CommandResult {
    let mut config = session.runtime.config();
    config.ports[port].0 = device;
    Ok(session.apply(config, session.settings.clone())?)
}

fn set_argument(
    session: &mut Session<'_>,
    args: &Arguments<'_>,
    key: &str,
    value: &str,
) -> CommandResult {
    let (port, device) = bond(session, args)?;
    replace_device(
        session,
        port.id(),
        bonds::rebuilt(&device, device.members(), (key, Some(value))),
    )
}

fn require_no_forwarding(session: &Session<'_>) -> CommandResult {
    let forwards = CommandError::new("Please stop forwarding first", "type `stop`");
    if session.started().is_some() { Err(forwards) } else { Ok(()) }
}

pub fn create(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    require_no_forwarding(session)?;
    let names: Vec<_> = session.ports().iter().map(|port| port.info().name).collect();
    let mut candidates = (0..=names.len()).map(|nth| format!("net_bonding_testpmd_{nth}"));
    let name = candidates.find(|name| !names.contains(name)).unwrap_or_default();
    let device = DeviceSpec::new(&name).with("mode", args.number("BONDMODE"));
    let id = ports::add(session, device)
        .map_err(|error| CommandError::new("\t Failed to create bonding device.", error))?;
    reply(format_args!("Created new bonding device {name} on (port {id}).\n"))
}

pub fn add_member(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    require_no_forwarding(session)?;
    let (port, device) = bond(session, args)?;
    let joining = port_by_id(session, args.number("MEMBER"), args.span("MEMBER"))?;
    if joining.bond().is_some() {
        let headline =
            format!("\t Failed to add member {} to main port = {}.", joining.id(), port.id());
        return Err(
            CommandError::new(headline, "a bond cannot be a member").at(args.span("MEMBER"))
        );
    }
    let (id, before) = (joining.id(), session.settings.clone());
    let member = session.runtime.config().ports.swap_remove(id).0;
    // The port lets go of the device first, since few can be open twice.
    let was_started = joining.info().phase != Phase::Stopped;
    joining.stop();
    session.settings.ports.remove(&id);
    let joined = replace_device(session, id, bonds::holder(&member))
        .and_then(|()| replace_device(session, port.id(), device.with_member(member.clone())));
    if joined.is_err() {
        session.settings = before;
        replace_device(session, id, member)?;
        was_started.then(|| joining.start()).transpose()?;
    }
    joined
}

pub fn remove_member(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    require_no_forwarding(session)?;
    let (port, device) = bond(session, args)?;
    let (id, member) = member(session, &device, args)?;
    let primary = device.args().find_map(|(key, name)| name.filter(|_| key == "primary"));
    let primary = primary.filter(|&name| name != member.name());
    let others = device.members().filter(|other| *other != member);
    replace_device(session, port.id(), bonds::rebuilt(&device, others, ("primary", primary)))?;
    give_back(session, id, member)
}

/// Makes `member` a stopped port again, under the id that it had.
fn give_back(session: &mut Session<'_>, id: PortId, member: DeviceSpec) -> CommandResult {
    replace_device(session, id, member)?;
    session.settings.ports.add(id);
    Ok(())
}

pub fn mode(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    set_argument(session, args, "mode", &args.number("BONDMODE").to_string())
}

pub fn primary(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (_, primary) = member(session, &bond(session, args)?.1, args)?;
    set_argument(session, args, "primary", primary.name())
}

pub fn address(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    set_argument(session, args, "mac", args.text("MAC"))
}

pub fn xmit_policy(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let policy = ["l2", "l23", "l34"].into_iter().find(|word| args.has(word));
    set_argument(session, args, "xmit_policy", policy.unwrap_or_default())
}

pub fn agg_mode(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let mode = ["stable", "bandwidth", "count"].into_iter().find(|word| args.has(word));
    set_argument(session, args, "agg_mode", mode.unwrap_or_default())
}

pub fn monitoring(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    bond(session, args)?;
    reply("Nothing to set: links are checked every 50 ms, and whenever a member refuses a packet\n")
}

pub fn dedicated_queues(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    bond(session, args)?;
    reply("Nothing to set: LACP runs whether or not the port is polled\n")
}

pub fn show(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let status = bond(session, args)?.0.bond();
    reply(status.map(|status| display::bond_config(&session.runtime, &status)).unwrap_or_default())
}
