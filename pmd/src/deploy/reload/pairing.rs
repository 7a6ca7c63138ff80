//! Pairing the ports of a new file with the running ones.

use std::path::{Path, PathBuf};

use crate::Result;
use crate::base::error::refuse;
use crate::base::paths;
use crate::driver::{ArgKind, Args, Driver};
use crate::plan::{PortPlan, files};
use crate::service::{Outline, printable};

/// For each port of `next`, its index in `old`, unless it is new.
///
/// The device counts before the name, because two ports with one interface open would forward its frames twice.
pub(super) fn old_indexes(old: &Outline, next: &Outline) -> Vec<Option<usize>> {
    let has_same_name = |was: usize, is: usize| old.ports[was].name == next.ports[is].name;
    let has_same_device =
        |was: usize, is: usize| is_same_device(&old.plan.ports[was], &next.plan.ports[is]);
    let is_unchanged =
        |was: usize, is: usize| old.plan.ports[was].has_device_of(&next.plan.ports[is]);
    let tests: [&dyn Fn(usize, usize) -> bool; 4] = [
        &|was, is| has_same_name(was, is) && has_same_device(was, is),
        &has_same_device,
        &has_same_name,
        &is_unchanged,
    ];
    let (mut old_indexes, mut left): (_, Vec<_>) =
        (vec![None; next.ports.len()], (0..old.ports.len()).collect());
    for test in tests {
        for (is, was) in old_indexes.iter_mut().enumerate().filter(|(_, was)| was.is_none()) {
            *was = left.iter().position(|&was| test(was, is)).map(|nth| left.remove(nth));
        }
    }
    old_indexes
}

fn is_same_device(one: &PortPlan, other: &PortPlan) -> bool {
    let is_shared = |member| other.args.members.iter().any(|its| its.is_device_of(member));
    one.args.members.iter().any(is_shared) || devices(one).any(|device| has_device(other, device))
}

/// A bond stands for each of its members.
fn devices(port: &PortPlan) -> impl Iterator<Item = (&dyn Driver, &Args)> {
    let members = port.args.members.iter().map(|member| (&*member.driver, &member.args));
    members.chain(port.args.members.is_empty().then_some((&*port.driver, &port.args)))
}

fn has_device(port: &PortPlan, (driver, args): (&dyn Driver, &Args)) -> bool {
    devices(port).any(|(its, its_args)| {
        // No one argument names the interface of a `net_pcap`.
        let is_same_interface = driver.follows_interface()
            && !args.has_files()
            && args
                .given()
                .map(|(arg, value)| (arg.name, value))
                .eq(its_args.given().map(|(arg, value)| (arg.name, value)));
        its.name() == driver.name() && (args.names_device_of(its_args, driver) || is_same_interface)
    })
}

/// Refuses to move a device between a bond and a port that it is not paired with. Each port restarts alone, so
/// nothing would receive or count the device's frames in between.
pub(super) fn check_moves(
    old: &Outline,
    next: &Outline,
    old_indexes: &[Option<usize>],
) -> Result<()> {
    let is_bond = |port: &PortPlan| !port.args.members.is_empty();
    for (was, from) in old.plan.ports.iter().enumerate() {
        let successor = old_indexes.iter().position(|&index| index == Some(was));
        let stays = |device| successor.is_some_and(|is| has_device(&next.plan.ports[is], device));
        for device in devices(from).filter(|&device| !stays(device)) {
            let gains = |(to, earlier): (&PortPlan, &Option<usize>)| {
                (is_bond(from) || is_bond(to))
                    && has_device(to, device)
                    && !earlier.is_some_and(|was| has_device(&old.plan.ports[was], device))
            };
            if let Some(is) = next.plan.ports.iter().zip(old_indexes).position(gains) {
                let (from, to) = (&old.ports[was].name, &next.ports[is].name);
                return refuse(
                    printable(&format!(
                        "a device cannot move from port `{from}` to port `{to}` without a gap"
                    )),
                    "remove it in one reload and add it in the next, or restart instead",
                );
            }
        }
    }
    Ok(())
}

/// Refuses to open a file or a pipe that is in use. That would truncate an output file, put a second header into
/// an output pipe, or miss the header of an input pipe.
pub(super) fn check_files(
    old: &Outline,
    next: &Outline,
    old_indexes: &[Option<usize>],
) -> Result<()> {
    let written: Vec<_> = old.plan.ports.iter().flat_map(output_files).collect();
    let is_written =
        |(_, file): &(_, PathBuf)| written.iter().any(|(_, other)| paths::is_same(file, other));
    let read: Vec<_> = old.plan.ports.iter().flat_map(input_streams).collect();
    let is_read =
        |path: &&Path| read.iter().any(|other| path == other || paths::is_same(path, other));
    for ((port, entry), was) in next.plan.ports.iter().zip(&next.ports).zip(old_indexes) {
        let is_opened = was.is_none_or(|was| !port.has_device_of(&old.plan.ports[was]));
        // A bond takes over the members that stay as they are.
        let old_members = was.iter().flat_map(|&was| &old.plan.ports[was].args.members);
        let kept =
            old_members.filter(|old| port.args.members.iter().any(|new| new.key() == old.key()));
        let kept: Vec<_> =
            kept.flat_map(|member| member.args.given()).map(|(_, it)| Path::new(it)).collect();
        let clash = |verb: &str, path: &Path, state: &str| {
            let (name, path) = (&entry.name, path.display());
            printable(&format!(
                "with these arguments, port `{name}` would {verb} `{path}`, which is being {state}"
            ))
        };
        if is_opened
            && let Some((path, _)) =
                output_files(port).filter(|(path, _)| !kept.contains(path)).find(is_written)
        {
            return refuse(
                clash("overwrite", path, "written"),
                "give it another file, or restart instead",
            );
        }
        if is_opened
            && let Some(path) =
                input_streams(port).filter(|path| !kept.contains(path)).find(is_read)
        {
            return refuse(clash("begin in the middle of", path, "read"), "restart instead");
        }
    }
    Ok(())
}

/// Each output, and the file that it claims.
fn output_files(port: &PortPlan) -> impl Iterator<Item = (&Path, PathBuf)> {
    files::of(port, ArgKind::OutputFile)
        .map(|path| (paths::output_path(path), files::claimed(port, path)))
}

fn input_streams(port: &PortPlan) -> impl Iterator<Item = &Path> {
    files::of(port, ArgKind::InputFile).filter(|path| paths::is_read_once(path))
}
