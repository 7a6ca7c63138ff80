//! Flows: the rules that lead frames to a queue pair.

use std::sync::Arc;

use pollmode_mbuf::header::MacAddr;
use rdma_sys::ibv_flow_attr_type::{
    IBV_FLOW_ATTR_ALL_DEFAULT, IBV_FLOW_ATTR_MC_DEFAULT, IBV_FLOW_ATTR_NORMAL,
};
use rdma_sys::ibv_flow_spec_type::{
    self, IBV_FLOW_SPEC_ACTION_DROP, IBV_FLOW_SPEC_ACTION_HANDLE, IBV_FLOW_SPEC_ACTION_TAG,
    IBV_FLOW_SPEC_ETH, IBV_FLOW_SPEC_GRE, IBV_FLOW_SPEC_INNER, IBV_FLOW_SPEC_IPV4,
    IBV_FLOW_SPEC_IPV4_EXT, IBV_FLOW_SPEC_IPV6, IBV_FLOW_SPEC_TCP, IBV_FLOW_SPEC_UDP,
    IBV_FLOW_SPEC_VXLAN_TUNNEL,
};
use rdma_sys::{
    ibv_flow, ibv_flow_attr, ibv_flow_spec_action_drop, ibv_flow_spec_action_handle,
    ibv_flow_spec_action_tag, ibv_flow_spec_eth, ibv_flow_spec_gre, ibv_flow_spec_ipv4,
    ibv_flow_spec_ipv4_ext, ibv_flow_spec_ipv6, ibv_flow_spec_tcp_udp, ibv_flow_spec_tunnel,
};

use super::raw::{Owned, extended};
use crate::{FlowRewrite, QueuePair, Result};

/// Which frames a flow takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(clippy::large_enum_variant, reason = "nearly all match, and a box would not be `Copy`")]
pub enum FlowKind {
    /// Those that match, unless a flow with a lower priority number matches too.
    Matching(Match, u16),
    /// Those that no other flow took.
    AllDefault,
    /// The multicast ones that no other flow took.
    MulticastDefault,
}

/// A value, and the mask of the bits in which a field must have it. The default is any value.
pub type Bits<T> = (T, T);

/// What a frame must be like. mlx4 has only the destination, the tag, IPv4's addresses and the ports,
/// **and ignores the source and the type silently**.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Match {
    /// Its destination.
    pub destination: Bits<MacAddr>,
    /// Its source.
    pub source: Bits<MacAddr>,
    /// Its outermost tag. With no mask, any frame will do, tagged or not.
    pub tag: Bits<u16>,
    /// The type that follows its tags.
    pub ether_type: Bits<u16>,
    /// Its IP header.
    pub network: Option<NetworkMatch>,
    /// Its TCP or UDP header, which needs the IP one.
    pub transport: Option<TransportMatch>,
    /// Its tunnel's header, and the packet in that.
    pub tunnel: Option<(TunnelMatch, InnerMatch)>,
    /// Not a condition: what else the flow does.
    pub action: FlowAction,
}

/// What a tunnel's header must be like. The card reads 0 for a field that a frame lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "the names say it")]
pub enum TunnelMatch {
    Vxlan { vni: Bits<u32> },
    Gre { protocol: Bits<u16>, key: Bits<u32> },
}

/// What the packet in a tunnel must be like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "they are as in `Match`")]
pub struct InnerMatch {
    pub destination: Bits<MacAddr>,
    pub source: Bits<MacAddr>,
    pub network: Option<NetworkMatch>,
    pub transport: Option<TransportMatch>,
}

/// What an IP header must be like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "the names say it")]
pub struct NetworkMatch {
    pub is_ipv6: bool,
    pub source: Bits<u128>,
    pub destination: Bits<u128>,
    pub protocol: Bits<u8>,
    pub ecn: Bits<u8>,
}

/// What a TCP or UDP header must be like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "the names say it")]
pub struct TransportMatch {
    pub is_tcp: bool,
    pub source: Bits<u16>,
    pub destination: Bits<u16>,
}

/// What a flow does to its frames. mlx4 can only deliver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FlowAction {
    /// Leads them to its queue pair.
    #[default]
    Deliver,
    /// Also gives them this mark, up to [`Self::MAX_MARK`], which only a direct ring passes on.
    Mark(u32),
    /// Drops them.
    Drop,
}

impl FlowAction {
    /// A tag has 24 bits, and 0 stands for none.
    pub const MAX_MARK: u32 = 0xff_fffe;
}

/// An attached flow. Dropping it detaches it.
pub struct Flow {
    _raw: Owned<ibv_flow>,
    _target: Arc<QueuePair>,
    _rewrites: Arc<[FlowRewrite]>,
}

impl Flow {
    /// Leads frames of `kind` to `target`.
    pub fn attach(target: &Arc<QueuePair>, kind: FlowKind) -> Result<Self> {
        Self::attach_rewriting(target, kind, Arc::default())
    }

    /// The same, and changes them on the way.
    pub fn attach_rewriting(
        target: &Arc<QueuePair>,
        kind: FlowKind,
        rewrites: Arc<[FlowRewrite]>,
    ) -> Result<Self> {
        const STEP: &str = "ibv_create_flow";
        let (type_, priority, mut specs) = match kind {
            FlowKind::Matching(pattern, priority) => {
                (IBV_FLOW_ATTR_NORMAL, priority, pattern.specs())
            }
            FlowKind::AllDefault => (IBV_FLOW_ATTR_ALL_DEFAULT, 0, Vec::new()),
            FlowKind::MulticastDefault => (IBV_FLOW_ATTR_MC_DEFAULT, 0, Vec::new()),
        };
        specs.extend(rewrites.iter().map(|rewrite| {
            let pointer = padded(&rewrite.raw.get().expose_provenance().to_ne_bytes());
            spec::<ibv_flow_spec_action_handle>(IBV_FLOW_SPEC_ACTION_HANDLE, &pointer)
        }));
        // One buffer: the attributes, and then each spec at its own size.
        let bytes = [vec![0; size_of::<ibv_flow_attr>()], specs.concat()].concat();
        let mut words: Vec<_> =
            bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)).collect();
        let (size, num_of_specs, port) = (bytes.len() as u16, specs.len() as u8, target.port);
        let attributes =
            ibv_flow_attr { comp_mask: 0, type_, size, priority, num_of_specs, port, flags: 0 };
        let create = extended!(target.domain.context, ibv_create_flow, STEP)?;
        let destroy = extended!(target.domain.context, ibv_destroy_flow, STEP)?;
        // SAFETY: the buffer is aligned for the attributes, and has the specs that they count. Those point at live actions.
        let raw = unsafe {
            let start = words.as_mut_ptr().cast::<ibv_flow_attr>();
            start.write(attributes);
            Owned::new(STEP, create(target.raw.get(), start), destroy)?
        };
        Ok(Self { _raw: raw, _target: Arc::clone(target), _rewrites: rewrites })
    }
}

impl Match {
    fn specs(&self) -> Vec<Vec<u8>> {
        let mut specs = self.header_specs(0);
        if let Some((tunnel, InnerMatch { destination, source, network, transport })) = self.tunnel
        {
            let inner = Self { destination, source, network, transport, ..Self::default() };
            specs.push(tunnel.spec());
            specs.extend(inner.header_specs(IBV_FLOW_SPEC_INNER));
        }
        match self.action {
            FlowAction::Deliver => {}
            FlowAction::Mark(mark) => {
                let tag = padded(&mark.saturating_add(1).to_ne_bytes());
                specs.push(spec::<ibv_flow_spec_action_tag>(IBV_FLOW_SPEC_ACTION_TAG, &tag));
            }
            FlowAction::Drop => {
                specs.push(spec::<ibv_flow_spec_action_drop>(IBV_FLOW_SPEC_ACTION_DROP, &[]));
            }
        }
        specs
    }

    /// `level` is 0, or the bit that makes a spec an inner one.
    fn header_specs(&self, level: ibv_flow_spec_type::Type) -> Vec<Vec<u8>> {
        let mac = |(value, mask): Bits<MacAddr>| [value.0.to_vec(), mask.0.to_vec()];
        let (ether_type, tag) = (field(self.ether_type, 2), field(self.tag, 2));
        let ethernet = filters(&[mac(self.destination), mac(self.source), ether_type, tag]);
        let mut specs = vec![spec::<ibv_flow_spec_eth>(IBV_FLOW_SPEC_ETH | level, &ethernet)];
        specs.extend(self.network.map(|network| network.spec(level)));
        if let Some(TransportMatch { is_tcp, source, destination }) = self.transport {
            let kind = if is_tcp { IBV_FLOW_SPEC_TCP } else { IBV_FLOW_SPEC_UDP };
            let ports = filters(&[field(destination, 2), field(source, 2)]);
            specs.push(spec::<ibv_flow_spec_tcp_udp>(kind | level, &ports));
        }
        specs
    }
}

impl TunnelMatch {
    fn spec(self) -> Vec<u8> {
        match self {
            Self::Vxlan { vni } => spec::<ibv_flow_spec_tunnel>(
                IBV_FLOW_SPEC_VXLAN_TUNNEL,
                &padded(&filters(&[field(vni, 4)])),
            ),
            Self::Gre { protocol, key } => {
                let filters = filters(&[field((0_u8, 0), 2), field(protocol, 2), field(key, 4)]);
                spec::<ibv_flow_spec_gre>(IBV_FLOW_SPEC_GRE, &padded(&filters))
            }
        }
    }
}

impl NetworkMatch {
    fn spec(self, level: ibv_flow_spec_type::Type) -> Vec<u8> {
        let len = if self.is_ipv6 { 16 } else { 4 };
        let (source, destination) = (field(self.source, len), field(self.destination, len));
        let (protocol, any) = (field(self.protocol, 1), |len| field((0_u8, 0), len));
        if self.is_ipv6 {
            let filters =
                filters(&[source, destination, any(4), protocol, field(self.ecn, 1), any(2)]);
            spec::<ibv_flow_spec_ipv6>(IBV_FLOW_SPEC_IPV6 | level, &padded(&filters))
        } else if self.protocol.1 | self.ecn.1 == 0 {
            let filters = filters(&[source, destination]);
            spec::<ibv_flow_spec_ipv4>(IBV_FLOW_SPEC_IPV4 | level, &padded(&filters))
        } else {
            let filters = filters(&[source, destination, protocol, field(self.ecn, 1), any(2)]);
            spec::<ibv_flow_spec_ipv4_ext>(IBV_FLOW_SPEC_IPV4_EXT | level, &padded(&filters))
        }
    }
}

/// The value and the mask of a field of `len` bytes, in network order.
fn field<T: Into<u128>>((value, mask): Bits<T>, len: usize) -> [Vec<u8>; 2] {
    [value, mask].map(|bits| bits.into().to_be_bytes()[16 - len..].to_vec())
}

/// A spec has the values of all its fields, and then their masks.
fn filters(fields: &[[Vec<u8>; 2]]) -> Vec<u8> {
    (0..2).flat_map(|half| fields.iter().flat_map(move |field| &field[half])).copied().collect()
}

/// The filters of IP and of tunnels, a tag and an action come after two bytes of padding.
fn padded(bytes: &[u8]) -> Vec<u8> {
    [&[0; 2], bytes].concat()
}

/// The bytes of a spec of C type `T`. An all-zero mask matches the protocol alone.
fn spec<T>(kind: ibv_flow_spec_type::Type, filters: &[u8]) -> Vec<u8> {
    let mut bytes =
        [&kind.to_ne_bytes()[..], &(size_of::<T>() as u16).to_ne_bytes(), filters].concat();
    bytes.resize(size_of::<T>(), 0);
    bytes
}
