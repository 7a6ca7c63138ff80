//! Pause frames.

use pollmode::driver::FlowControl;

use super::{Arguments, CommandError, CommandResult, Session, port, reply};
use crate::testpmd::display::{STARS, on_off};

pub fn show(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    let FlowControl { rx, tx, autoneg } = port.flow_control().ok_or_else(|| {
        let advice = "that takes a card of the kernel's, under `net_af_packet` or `net_af_xdp`";
        CommandError::new("Failed to get current flow ctrl information: err = -95", advice)
    })?;
    let [rx, tx, autoneg] = [rx, tx, autoneg].map(on_off);
    reply(format_args!(
        "\n{STARS} Flow control infos for port {:<2} {STARS}\nFC mode:\n   Rx pause: {rx}\n   Tx pause: {tx}\nAutoneg: {autoneg}\n",
        port.id()
    ))
}

pub fn set(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    if let Some((_, span)) = args.numbers("N").zip(args.spans("N")).find(|&(number, _)| number != 0)
    {
        return Err(CommandError::bad_arguments(span, "the card's driver chooses this; give 0"));
    }
    let mut wanted = port.flow_control().unwrap_or_default();
    for (name, switch) in
        [("rx", &mut wanted.rx), ("tx", &mut wanted.tx), ("autoneg", &mut wanted.autoneg)]
    {
        *switch = args.word_after(name).map_or(*switch, |word| word == "on");
    }
    port.set_flow_control(wanted)
        .map_err(|error| CommandError::new("bad flow control parameter", error))
}
