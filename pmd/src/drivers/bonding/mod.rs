//! `net_bonding`: one port over several devices of any driver, for a link that outlives one of them.

mod counts;
mod device;
mod frames;
mod hash;
mod lacp;
mod link;
mod member;
mod member_tx;
mod needs;
mod options;
mod queues;
mod receive;
mod roles;
mod selection;
mod transmit;
mod unsent;

use std::path::Path;

use options::Options;

use crate::driver::{Arg, Args, Device, Driver, FileSeries, Host, MemberPlan, Needs};
use crate::{PortConfig, Result};

pub(super) struct Bonding;

impl Driver for Bonding {
    fn name(&self) -> &'static str {
        "bonding"
    }

    fn arguments(&self) -> &'static [Arg] {
        options::ARGUMENTS
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        needs::of_bond(&Options::new(args)?, &args.members, port)
    }

    fn memory(&self, args: &Args, port: &PortConfig, _: &Needs) -> usize {
        let Ok(options) = Options::new(args) else { return 0 };
        let port = needs::member_config(&options, port);
        let memory = |member: &MemberPlan| {
            let needs = needs::of_member(member, &port).ok()?;
            Some(member.driver.memory(&member.args, &port, &needs))
        };
        args.members.iter().filter_map(memory).sum()
    }

    fn preloads(&self, args: &Args, needs: &Needs) -> Vec<(usize, String)> {
        args.members.iter().flat_map(|member| member.driver.preloads(&member.args, needs)).collect()
    }

    fn series(&self, args: &Args, output: &Path) -> Option<Box<dyn FileSeries>> {
        let writes = |member: &&MemberPlan| member.args.given().any(|(_, path)| output == path);
        let member = args.members.iter().find(writes)?;
        member.driver.series(&member.args, output)
    }

    fn node(&self, args: &Args) -> Option<u32> {
        args.members.iter().find_map(|member| member.driver.node(&member.args))
    }

    /// A bond that replaces another takes over its open members, so the old one must last until then.
    fn follows_interface(&self) -> bool {
        true
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        Ok(Box::new(device::Bond::open(Options::new(args)?, &args.members, host)?))
    }
}
