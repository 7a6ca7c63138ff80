//! The flags before the `--`: CPUs, memory and devices.

use clap::{ArgAction, Parser};
use log::LevelFilter;
use pollmode::{DeviceSpec, Error, Result};

use super::lcores::{self, Lcore, Lcores};
use crate::values::{self, Numbers};

#[derive(Debug, Parser)]
#[command(version, disable_version_flag = true)]
#[expect(clippy::option_option, reason = "absent, or present with or without a value")]
pub struct EalFlags {
    /// A device, from the list below; repeats
    #[arg(long, value_name = "DEVICE")]
    pub vdev: Vec<DeviceSpec>,

    /// A PCI device; repeats [default: with no --vdev, the cards that are bound to vfio-pci]
    #[arg(short, long, short_alias = 'w', value_name = "BDF")]
    pub allow: Vec<DeviceSpec>,

    /// Open no PCI device, whatever -a names
    #[arg(long)]
    pub no_pci: bool,

    /// A card to leave alone, when no device is named; repeats
    #[arg(short, long, value_name = "BDF")]
    pub block: Vec<String>,

    /// The lcores, as CPUs (0-3,8) or as LCORE@CPUS (0@1,1@1) [default: the allowed CPUs]
    #[arg(short, long, value_name = "LIST", value_parser = lcores::parse, overrides_with = "coremask")]
    lcores: Option<Lcores>,

    /// The lcores, as a mask of CPUs
    #[arg(short, long, value_name = "HEX", value_parser = values::mask)]
    coremask: Option<Numbers>,

    /// The lcore that does not forward [default: the first]
    #[arg(long, alias = "master-lcore", value_name = "ID")]
    main_lcore: Option<usize>,

    /// Number the lcores consecutively, from 0 or from FIRST
    #[arg(short = 'R', long, value_name = "FIRST", num_args = 0..=1, require_equals = true)]
    remap_lcore_ids: Option<Option<u16>>,

    /// Use ordinary pages
    #[arg(long)]
    pub no_huge: bool,

    /// How much to say on standard error: 1 to 8, or error, warning, info, debug
    #[arg(long, value_name = "LEVEL", value_parser = values::log_level)]
    log_level: Vec<Option<LevelFilter>>,

    /// Print the version, and carry on
    #[arg(short = 'v', action = ArgAction::SetTrue)]
    pub announce_version: bool,

    /// Print the version
    #[arg(long, action = ArgAction::Version)]
    version: (),

    // These mean nothing here, but a wrong value is still a mistake.
    #[arg(short = 'n', long, hide = true, value_name = "N")]
    memory_channels: Option<u8>,
    #[arg(short = 'm', long, hide = true, value_name = "MB")]
    memory_size: Option<u32>,
    #[arg(long, hide = true, value_name = "MODE", value_parser = ["pa", "va"], ignore_case = true)]
    iova_mode: Option<String>,
    #[arg(long, hide = true, value_name = "TYPE", value_parser = ["auto", "primary", "secondary"], ignore_case = true)]
    proc_type: Option<String>,
}

impl EalFlags {
    pub fn log_level(&self) -> LevelFilter {
        self.log_level.iter().flatten().next_back().copied().unwrap_or(LevelFilter::Info)
    }

    pub fn check(&self) -> Result<()> {
        if self.proc_type.as_ref().is_some_and(|kind| kind.eq_ignore_ascii_case("secondary")) {
            let alone = Error::config(
                "--proc-type=secondary is not supported: pollmode shares no state between processes",
            );
            return Err(alone.with_remedy("run one process for all the queues"));
        }
        let mut blocked =
            self.block.iter().filter_map(|text| text.parse::<DeviceSpec>().ok()?.pci_address());
        let is_named = |address: &_| {
            self.devices().any(|device| device.pci_address().as_ref() == Some(address))
        };
        if let Some(address) = blocked.find(is_named) {
            return Err(Error::config(format!(
                "{address} is both allowed, by -a, and blocked, by -b"
            ))
            .with_remedy("leave one out"));
        }
        Ok(())
    }

    /// The devices to open. Those on PCI get the first ids, as in DPDK.
    pub fn devices(&self) -> impl Iterator<Item = &DeviceSpec> {
        let named = self.allow.iter().chain(&self.vdev);
        named.filter(|device| !self.no_pci || device.pci_address().is_none())
    }

    /// The main lcore, and those that may forward: at least `wanted` of them, unless the user listed fewer.
    pub fn lcores(&self, wanted: usize) -> Result<(Lcore, Vec<Lcore>)> {
        let allowed = pollmode::allowed_cpus();
        let listed = self.lcores.clone().or_else(|| self.coremask.clone().map(Lcores::from));
        let is_listed = listed.is_some();
        let Lcores(mut lcores) = listed.unwrap_or_else(|| Numbers(allowed.clone()).into());
        if let Some(cpu) =
            lcores.iter().flat_map(|lcore| &lcore.cpus).find(|cpu| !allowed.contains(cpu))
        {
            let forbidden =
                Error::config(format!("CPU {cpu} is not one that this process may use"));
            return Err(forbidden.with_remedy(format!(
                "choose from {allowed:?}, or share them, as in --lcores 0@{0},1@{0}",
                allowed[0]
            )));
        }
        if let Some(first) = self.remap_lcore_ids {
            (usize::from(first.unwrap_or(0))..)
                .zip(&mut lcores)
                .for_each(|(id, lcore)| lcore.id = id);
        }
        let main = lcores.iter().position(|lcore| self.main_lcore.is_none_or(|id| id == lcore.id));
        let main = main.ok_or_else(|| {
            Error::config("--main-lcore is not among the lcores").with_remedy("add it to -l")
        })?;

        // The main lcore mostly sleeps, so a worker can have its CPU where there are too few.
        let missing = if is_listed {
            usize::from(lcores.len() == 1)
        } else {
            (wanted + 1).saturating_sub(lcores.len())
        };
        let next_id = lcores.last().map_or(0, |last| last.id + 1);
        let shared = lcores.iter().cycle().skip(main).take(missing);
        let extra: Vec<_> = (next_id..)
            .zip(shared)
            .map(|(id, host)| Lcore { id, cpus: host.cpus.clone() })
            .collect();
        lcores.extend(extra);
        Ok((lcores.remove(main), lcores))
    }
}
