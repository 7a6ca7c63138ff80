//! Flows: the rules that lead frames to a queue pair.

use std::sync::Arc;

use pollmode_mbuf::header::MacAddr;
use rdma_sys::ibv_flow_attr_type::{
    IBV_FLOW_ATTR_ALL_DEFAULT, IBV_FLOW_ATTR_MC_DEFAULT, IBV_FLOW_ATTR_NORMAL,
};
use rdma_sys::ibv_flow_spec_type::{
    self, IBV_FLOW_SPEC_ACTION_TAG, IBV_FLOW_SPEC_ETH, IBV_FLOW_SPEC_IPV4, IBV_FLOW_SPEC_IPV6,
    IBV_FLOW_SPEC_TCP, IBV_FLOW_SPEC_UDP,
};
use rdma_sys::{
    ibv_flow, ibv_flow_attr, ibv_flow_spec_action_tag, ibv_flow_spec_eth, ibv_flow_spec_ipv4,
    ibv_flow_spec_ipv6, ibv_flow_spec_tcp_udp,
};

use super::raw::{Raw, extended};
use crate::{QueuePair, Result};

/// Which frames a flow takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FlowKind {
    /// Those that match, unless a flow with a lower priority number matches too.
    Matching(Match, u16),
    /// Those that no other flow took.
    Leftovers,
    /// The multicast ones that no other flow took.
    MulticastLeftovers,
}

/// What a frame must be like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Match {
    /// Its destination, in the bits of `destination_mask`.
    pub destination: MacAddr,
    /// The bits that count.
    pub destination_mask: MacAddr,
    /// Its VLAN id. With none, any frame will do, tagged or not.
    pub vlan: Option<u16>,
    /// The headers that follow Ethernet, outermost first. mlx4 lacks IPv6.
    pub protocols: &'static [Protocol],
    /// Not a condition: the mark that a direct ring gives the frame, below 2²⁴ − 1. mlx4 has none.
    pub mark: Option<u32>,
}

/// A header that a frame must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Protocol {
    Ipv4,
    Ipv6,
    Tcp,
    Udp,
}

/// An attached flow. Dropping it detaches it.
pub struct Flow {
    raw: Raw<ibv_flow>,
    target: Arc<QueuePair>,
}

impl Flow {
    /// Leads frames of `kind` to `target`.
    pub fn attach(target: &Arc<QueuePair>, kind: FlowKind) -> Result<Self> {
        const STEP: &str = "ibv_create_flow";
        let (type_, priority, specs) = match kind {
            FlowKind::Matching(pattern, priority) => {
                (IBV_FLOW_ATTR_NORMAL, priority, pattern.specs())
            }
            FlowKind::Leftovers => (IBV_FLOW_ATTR_ALL_DEFAULT, 0, Vec::new()),
            FlowKind::MulticastLeftovers => (IBV_FLOW_ATTR_MC_DEFAULT, 0, Vec::new()),
        };
        // One buffer: the attributes, and then each spec at its own size.
        let bytes = [vec![0; size_of::<ibv_flow_attr>()], specs.concat()].concat();
        let mut words: Vec<_> =
            bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)).collect();
        let (size, num_of_specs) = (bytes.len() as u16, specs.len() as u8);
        let attributes = ibv_flow_attr {
            comp_mask: 0,
            type_,
            size,
            priority,
            num_of_specs,
            port: target.port,
            flags: 0,
        };
        let create = extended!(target.domain.context, ibv_create_flow, STEP)?;
        // SAFETY: the buffer is aligned for the attributes, and has the specs that they count.
        let raw = Raw::new(STEP, unsafe {
            let start = words.as_mut_ptr().cast::<ibv_flow_attr>();
            start.write(attributes);
            create(target.raw.get(), start)
        })?;
        Ok(Self { raw, target: Arc::clone(target) })
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        if let Ok(destroy) =
            extended!(self.target.domain.context, ibv_destroy_flow, "ibv_destroy_flow")
        {
            // SAFETY: the flow is ours, and its queue pair is still alive.
            unsafe { destroy(self.raw.get()) };
        }
    }
}

impl Match {
    fn specs(&self) -> Vec<Vec<u8>> {
        // A filter is the destination, the source, the ether type and the tag, in network order.
        let filter = |mac: MacAddr, tag: u16| [&mac.0[..], &[0; 8], &tag.to_be_bytes()].concat();
        let (tag, tag_mask) = self.vlan.map_or((0, 0), |id| (id, 0x0fff));
        let value_and_mask =
            [filter(self.destination, tag), filter(self.destination_mask, tag_mask)].concat();
        let inner = self.protocols.iter().map(|protocol| match protocol {
            Protocol::Ipv4 => spec::<ibv_flow_spec_ipv4>(IBV_FLOW_SPEC_IPV4, &[]),
            Protocol::Ipv6 => spec::<ibv_flow_spec_ipv6>(IBV_FLOW_SPEC_IPV6, &[]),
            Protocol::Tcp => spec::<ibv_flow_spec_tcp_udp>(IBV_FLOW_SPEC_TCP, &[]),
            Protocol::Udp => spec::<ibv_flow_spec_tcp_udp>(IBV_FLOW_SPEC_UDP, &[]),
        });
        // A tag of 0 is none, and it comes after two bytes of padding.
        let tag = self.mark.map(|mark| {
            spec::<ibv_flow_spec_action_tag>(
                IBV_FLOW_SPEC_ACTION_TAG,
                &[&[0; 2][..], &mark.saturating_add(1).to_ne_bytes()].concat(),
            )
        });
        [spec::<ibv_flow_spec_eth>(IBV_FLOW_SPEC_ETH, &value_and_mask)]
            .into_iter()
            .chain(inner)
            .chain(tag)
            .collect()
    }
}

/// The bytes of a spec of C type `T`. An all-zero mask matches the protocol alone.
fn spec<T>(kind: ibv_flow_spec_type::Type, filters: &[u8]) -> Vec<u8> {
    let mut bytes =
        [&kind.to_ne_bytes()[..], &(size_of::<T>() as u16).to_ne_bytes(), filters].concat();
    bytes.resize(size_of::<T>(), 0);
    bytes
}
