//! One forward of a fan-out: which of its outputs a packet goes to, and in what form.

use std::time::Duration;

use pollmode_rss::filter::{BATCH, bits};

use super::fwd_stream::FwdStream;
use super::shares::Shares;
use super::{Forward, Wait};
use crate::header::ether_type;
use crate::plan::{self, Edits};
use crate::port::LiveStatus;
use crate::{Caches, Flags, Mbuf, Runtime};

pub(super) struct Branch {
    outputs: Vec<Outlet>,
    /// Only if the outputs share connections.
    shares: Option<Shares>,
    /// The links of those outputs. A file waits for its outputs, so its branches follow none.
    links: Vec<LiveStatus>,
    sample: Option<u32>,
    edits: Option<Edits>,
}

#[derive(Clone, Copy)]
struct Outlet {
    /// Its position among the fan-out's streams.
    stream: usize,
    /// What that stream knows this branch by.
    origin: u8,
    /// Whether it writes a capture, which notes how long a truncated packet was.
    is_file: bool,
}

impl Branch {
    /// `made` has the shares that other branches have made already.
    pub(super) fn new<F: Forward>(
        runtime: &Runtime,
        index: usize,
        planned: &plan::Branch,
        streams: &mut [FwdStream<F>],
        made: &mut Vec<Shares>,
    ) -> Self {
        let (mut outputs, mut links) = (Vec::new(), Vec::new());
        for &(position, _) in &planned.outputs {
            let (stream, wait) = streams[position].planned();
            let port = stream.home_port();
            let is_file = runtime.plan().ports[port].args.writes_only_files();
            outputs.push(Outlet {
                stream: position,
                origin: streams[position].origins.add(index, planned.forward),
                is_file,
            });
            links.extend(
                (planned.shares() && wait != Wait::Forever)
                    .then(|| runtime.ports()[port].live_status()),
            );
        }
        let shares = planned
            .shares()
            .then(|| Shares::among(made, planned.outputs.iter().map(|output| output.1).collect()));
        let edits = (planned.edits != Edits::default()).then_some(planned.edits);
        Self { outputs, shares, links, sample: planned.sample, edits }
    }

    pub(super) fn needs_hash(&self) -> bool {
        self.shares.is_some() || self.sample.is_some()
    }

    pub(super) fn follow_links(&mut self, mut now: impl FnMut() -> Duration) {
        if let Some(shares) = self.shares.as_mut().filter(|_| !self.links.is_empty()) {
            shares.follow(self.links.iter().map(|link| link.up_for(&mut now)));
        }
    }

    /// Whether each of its packets goes to one output, as it is.
    #[inline(always)]
    pub(super) fn only_moves(&self) -> bool {
        self.edits.is_none()
            && self.sample.is_none()
            && (self.shares.is_some() || self.outputs.len() == 1)
    }

    /// Adds each of `packets` to the set of its output's stream, if it [only moves](Self::only_moves) them.
    #[inline(always)]
    pub(super) fn divide(&self, packets: u32, hashes: &[Option<u64>; BATCH], sets: &mut [u32]) {
        let Some(shares) = &self.shares else { return sets[self.outputs[0].stream] |= packets };
        for nth in bits(packets) {
            sets[self.outputs[shares.output(hashes[nth])].stream] |= 1 << nth;
        }
    }

    /// Hands `packet`, whose connection has this `hash`, to its outputs.
    #[inline(always)]
    pub(super) fn take<F: Forward>(
        &self,
        packet: Mbuf,
        hash: Option<u64>,
        streams: &mut [FwdStream<F>],
        caches: &mut Caches,
    ) {
        let Some((&last, others)) = self.chosen(hash).split_last() else {
            self.count_unsampled(streams);
            return caches.free_one(packet);
        };
        if !others.is_empty() {
            self.copy_to(others, &packet, streams, caches);
        }
        self.hand_over(last, packet, streams, caches);
    }

    /// Likewise with a copy of it.
    #[inline(never)]
    pub(super) fn copy<F: Forward>(
        &self,
        packet: &Mbuf,
        hash: Option<u64>,
        streams: &mut [FwdStream<F>],
        caches: &mut Caches,
    ) {
        match self.chosen(hash) {
            [] => self.count_unsampled(streams),
            outputs => self.copy_to(outputs, packet, streams, caches),
        }
    }

    /// The outputs of a connection. The shares go by the high bits of its hash, and sampling by the low ones.
    #[inline(always)]
    fn chosen(&self, hash: Option<u64>) -> &[Outlet] {
        let is_left_out = |one_in| {
            hash.is_some_and(|hash| ((hash & u64::from(u32::MAX)) * u64::from(one_in)) >> 32 != 0)
        };
        match &self.shares {
            _ if self.sample.is_some_and(is_left_out) => &[],
            Some(shares) => std::slice::from_ref(&self.outputs[shares.output(hash)]),
            None => &self.outputs,
        }
    }

    fn count_unsampled<F: Forward>(&self, streams: &mut [FwdStream<F>]) {
        streams[self.outputs[0].stream].origins.count_unsampled(self.outputs[0].origin);
    }

    #[inline(never)]
    fn copy_to<F: Forward>(
        &self,
        outputs: &[Outlet],
        packet: &Mbuf,
        streams: &mut [FwdStream<F>],
        caches: &mut Caches,
    ) {
        for &output in outputs {
            if let Some(copy) = streams[output.stream].copy_for(output.origin, packet, caches) {
                self.hand_over(output, copy, streams, caches);
            }
        }
    }

    #[inline(always)]
    fn hand_over<F: Forward>(
        &self,
        output: Outlet,
        mut packet: Mbuf,
        streams: &mut [FwdStream<F>],
        caches: &mut Caches,
    ) {
        let stream = &mut streams[output.stream];
        if self
            .edits
            .as_ref()
            .is_some_and(|edits| edit(edits, &mut packet, output.is_file).is_none())
        {
            stream.origins.count_unedited(output.origin);
            return caches.free_one(packet);
        }
        stream.accept(output.origin, packet);
    }
}

/// A packet that has no tunnel or tag to lose stays as it is. `None` if a tag cannot be added.
#[inline(never)]
fn edit(edits: &Edits, packet: &mut Mbuf, is_for_file: bool) -> Option<()> {
    if edits.decapsulates {
        packet.pop_tunnel();
    }
    if edits.pops_vlan {
        packet.pop_vlan();
    }
    edits.pushed_vlan.into_iter().try_for_each(|id| packet.push_vlan(ether_type::VLAN, id)).ok()?;
    if let Some(snaplen) = edits.snaplen.map(|len| len as usize).filter(|&len| len <= packet.len())
    {
        let wire_len = packet.wire_len();
        packet.truncate(snaplen);
        // Any other port would refuse a packet that is known to be truncated.
        if is_for_file {
            packet.set_wire_len(wire_len);
        } else {
            packet.remove_flags(Flags::TRUNCATED);
        }
    }
    Some(())
}
