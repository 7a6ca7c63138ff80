//! A pcap port's files and interfaces, each of which is one queue.

use std::collections::BTreeMap;

use super::disk::Settings;
use super::input::InputFile;
use super::output::Output;
use super::progress::Progress;
use super::reader::Replay;
use super::{EOF, IFACE, INPUTS, OUTPUTS, PHY_MAC, RX_IFACE, RX_PCAP, TX_PCAP, preload_limit};
use crate::driver::{
    Args, Device, DeviceCounters, FilterBy, Health, Host, Input, Queues, Setup, Status,
};
use crate::drivers::common::packet::{Link, Options};
use crate::header::MacAddr;
use crate::{Counts, MacFilter, Result, logging};

pub(super) struct PcapDevice {
    mac: MacAddr,
    /// In the order of their keys, which is that of the queues.
    ends: Vec<End>,
    endless: bool,
    down_at_end: bool,
}

enum End {
    Input(InputFile),
    Output(Box<Output>),
    Interface { link: Box<Link>, receives: bool, sends: bool },
}

/// How many pcap ports a runtime has opened. DPDK numbers their addresses so, and scripts expect them.
#[derive(Default)]
struct Opened(u8);

impl PcapDevice {
    pub(super) fn open(args: &Args, host: &mut Host) -> Result<Self> {
        let Opened(opened) = host.shared();
        let mut mac = MacAddr([0x02, b'p', b'c', b'a', b'p', *opened]);
        *opened = opened.wrapping_add(1);
        let replay = Replay::new(args, mac);
        let mut ends = Vec::new();
        for (arg, value) in args.given() {
            let (receives, sends) = (INPUTS.contains(arg), OUTPUTS.contains(arg));
            if *arg == RX_PCAP {
                ends.push(End::Input(InputFile::open(value, replay, preload_limit(args))?));
            } else if *arg == TX_PCAP {
                let output = Output::open(value, args, host)?;
                ends.push(End::Output(Box::new(output)));
            } else if receives || sends {
                let options = Options { see_outgoing: *arg == RX_IFACE, ..Options::default() };
                let mut link = Box::new(Link::open(value, options)?);
                if *arg == IFACE && args.is_on(&PHY_MAC) {
                    mac = link.status().mac;
                }
                ends.push(End::Interface { link, receives, sends });
            }
        }
        Ok(Self { mac, ends, endless: replay.endless, down_at_end: args.is_on(&EOF) })
    }

    fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.ends.iter_mut().filter_map(|end| {
            if let End::Interface { link, .. } = end { Some(&mut **link) } else { None }
        })
    }

    fn outputs(&mut self) -> impl Iterator<Item = &mut Output> {
        self.ends.iter_mut().filter_map(|end| {
            if let End::Output(output) = end { Some(&mut **output) } else { None }
        })
    }

    fn inputs(&self) -> impl Iterator<Item = &Progress> {
        self.ends
            .iter()
            .filter_map(|end| if let End::Input(file) = end { Some(&*file.progress) } else { None })
    }

    fn make_queues(&mut self, setup: Setup<'_>) -> Result<Queues> {
        let (mut queues, receiving) = (Queues::default(), setup.needs.rx_queues > 0);
        for end in &mut self.ends {
            match end {
                End::Input(file) if receiving => queues.rx.push(file.queue(setup.pool)?),
                End::Input(_) => {}
                End::Output(output) => queues.tx.push(output.queue(setup.handover)?),
                End::Interface { link, receives, sends } => {
                    let Queues { rx, tx } =
                        link.start_queues(setup, (*receives && receiving).into(), (*sends).into())?;
                    queues.rx.extend(rx);
                    queues.tx.extend(tx);
                }
            }
        }
        Ok(queues)
    }
}

impl Device for PcapDevice {
    fn status(&mut self) -> Status {
        let input = match self.inputs().map(Progress::input).max() {
            Some(Input::Reading) if self.endless => Input::Endless,
            input => input.unwrap_or(Input::Live),
        };
        let mtu = self.links().filter_map(|link| link.status().mtu).min();
        let link_up = self.links().all(|link| link.status().link_up)
            && !self.outputs().any(|output| output.is_down())
            && !(self.down_at_end && input == Input::Ended);
        let slowest = self.links().map(Link::status).min_by_key(|link| link.link_speed);
        let Status { link_speed, link_duplex, .. } = slowest.unwrap_or(Status::up(self.mac));
        Status { mtu, link_up, link_speed, link_duplex, input, ..Status::up(self.mac) }
    }

    fn card(&mut self) -> Option<String> {
        self.links().find_map(Link::card)
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        let (outputs, used) = (setup.needs.tx_queues, setup.port.tx_queues);
        if outputs > used {
            logging::warn!(
                "a pcap port has {outputs} outputs and {used} transmit queues, so the last {} get nothing",
                outputs - used
            );
        }
        self.make_queues(setup).inspect_err(|_| self.stop())
    }

    fn begin_outputs(&mut self) -> Result<()> {
        self.outputs().try_for_each(Output::begin)
    }

    fn check_outputs(&mut self, sent: &Counts) -> Result<()> {
        // One file's failure must not keep another from being finished.
        let verdicts: Vec<_> = self.outputs().map(|output| output.close(sent)).collect();
        verdicts.into_iter().collect()
    }

    fn follow(&mut self, args: &Args) -> Result<()> {
        let names = args.given().filter(|(arg, _)| **arg == TX_PCAP);
        let mut outputs = self.outputs().zip(names);
        outputs.try_for_each(|(output, (_, name))| {
            Settings::new(args, name).map(|settings| output.adjust(settings))
        })
    }

    fn stop(&mut self) {
        self.links().for_each(Link::stop);
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        // The port's address is not the interface's, so the interface must be told of it.
        let mut filter = filter.clone();
        filter.macs.extend((!filter.promiscuous).then_some(self.mac));
        for end in &mut self.ends {
            if let End::Interface { link, receives: true, .. } = end {
                link.set_filter(&filter)?;
            }
        }
        Ok(FilterBy::Software)
    }

    fn counters(&mut self) -> DeviceCounters {
        let of_links: Vec<_> = self.links().map(Device::counters).collect();
        let missed = of_links.iter().map(|counters| counters.missed).sum();
        let cut_short = self.inputs().map(|progress| progress.cut_short.get()).sum();
        let extra = [("rx_cut_short_packets", cut_short), ("tx_unread_packets", 0)];
        let mut extra = BTreeMap::from(extra.map(|(name, count)| (name.to_owned(), count)));
        for (name, count) in self.outputs().flat_map(|output| output.counters()) {
            *extra.entry(name.to_owned()).or_default() += count;
        }
        for (name, count) in of_links.into_iter().flat_map(|counters| counters.extra) {
            *extra.entry(name).or_default() += count;
        }
        DeviceCounters { missed, extra: extra.into_iter().collect() }
    }

    fn service(&mut self) -> Result<Health> {
        let (mut health, mut verdict) = (Health::Good, Ok(()));
        // One file's failure must not keep another from healing.
        for end in &mut self.ends {
            match end {
                End::Input(file) => verdict = verdict.and(file.progress.check()),
                End::Output(output) => verdict = verdict.and(output.service()),
                End::Interface { link, .. } => {
                    if link.service()? == Health::Restart {
                        health = Health::Restart;
                    }
                }
            }
        }
        verdict.map(|()| health)
    }
}
