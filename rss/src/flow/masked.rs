//! Patterns as values under masks, which is all that a hash table or a device can match.

use pollmode_mbuf::header::{TunnelKind, ether_type, protocol};

use super::deep::{self, DeepKey};
use super::field::{FieldInfo, Test};
use super::key::{self, Key, WORDS, at, has};
use super::rule::MAX_ALTERNATIVES;
use super::{Condition, Field, FieldValue, Layer, RuleError};

/// One way to match a pattern: certain bits of a frame's fields have certain values.
///
/// A pattern without a range has one. A range takes one for each prefix that it splits into.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct Masked {
    pub(super) value: Key,
    pub(super) mask: Key,
    /// The value and the mask of a deep key, if it looks at that.
    pub(super) deep: Option<Box<[[u8; deep::LEN]; 2]>>,
}

/// What a pattern asks of a tunnel and its packet, for a driver whose device sees into one.
#[doc(hidden)]
pub struct MaskedTunnel {
    /// The value and the mask of its identifier or key, if it must have one.
    pub id: Option<(u32, u32)>,
    /// Those of GRE's protocol.
    pub protocol: (u16, u16),
    /// Whether it must carry Ethernet.
    pub is_bridged: bool,
    /// What it carries.
    pub inner: Masked,
}

impl Masked {
    /// `None` if it names no tunnel, or also looks at a field that no key has.
    pub fn tunnel(&self) -> Option<MaskedTunnel> {
        let mut rest = *self.deep.clone()?;
        let mut take = |place: usize, len: usize| {
            rest.each_mut().map(|half| {
                let bytes = &mut half[place - key::LEN..][..len];
                let taken = bytes.to_vec();
                bytes.fill(0);
                taken
            })
        };
        let mut number = |place, len| {
            take(place, len).map(|bytes| bytes.iter().fold(0, |all, &it| all << 8 | u32::from(it)))
        };
        let [_, kind] = number(deep::at::TUNNEL, 1);
        let ([_, parts], [_, inner_parts]) =
            (number(deep::at::HAS, 1), number(deep::INNER + deep::at::HAS, 1));
        let (id, protocol) = (number(deep::at::TUNNEL_ID, 4), number(deep::at::TUNNEL_PROTOCOL, 2));
        let [value, mask] = take(deep::INNER, key::LEN).map(|bytes| place(0, &bytes));
        let has_more = parts as u8 & !deep::has::TUNNEL_ID != 0
            || inner_parts as u8 & !deep::has::ETHERNET != 0
            || rest[1].iter().any(|&mask| mask != 0);
        (kind != 0 && !has_more).then(|| MaskedTunnel {
            id: (parts != 0 || id[1] != 0).then_some(id.into()),
            protocol: protocol.map(|bits| bits as u16).into(),
            is_bridged: inner_parts != 0,
            inner: Self { value, mask, deep: None },
        })
    }

    /// Whether it looks at more than a [key](super::key) has.
    pub fn is_deep(&self) -> bool {
        self.deep.is_some()
    }

    /// The value that `field`, which is one of a key's, must have, and the mask of the bits that count.
    pub fn get<T: FieldValue>(&self, field: Field<T>) -> (T, T) {
        let FieldInfo { layer, offset, bits, .. } = field.0;
        let read = |key: Key| {
            let bytes = &key.to_bytes()[offset..offset + bits.div_ceil(8) as usize];
            let all = bytes.iter().fold(0, |all, &byte| all << 8 | u128::from(byte));
            T::from_wide(if self.needs(layer) { all & field.0.every_bit() } else { 0 })
        };
        (read(self.value), read(self.mask))
    }

    /// Whether only frames with this header match.
    pub fn needs(&self, layer: Layer) -> bool {
        self.and(&Self::of_layer(layer, 0)).as_ref() == Some(self)
    }

    /// Whether it looks at a TCP or UDP port, so that no fragment matches.
    pub fn needs_ports(&self) -> bool {
        self.mask.parts() & has::PORTS != 0
    }

    /// The same, but a first fragment's ports match too.
    #[must_use]
    pub fn with_first_fragments(self) -> Self {
        let flip = place(at::HAS, &[has::PORTS | has::ANY_PORTS]);
        let flipped = |key| zip(key, flip, |word, flip| word ^ flip);
        if self.needs_ports() {
            Self { value: flipped(self.value), mask: flipped(self.mask), ..self }
        } else {
            self
        }
    }

    /// Whether some frame could match both.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let differs = |word: usize| {
            (self.value.0[word] ^ other.value.0[word]) & self.mask.0[word] & other.mask.0[word]
        };
        (0..WORDS).fold(0, |any, word| any | differs(word)) == 0
            && self.deep.as_deref().zip(other.deep.as_deref()).is_none_or(
                |([value, mask], [others, other_mask])| {
                    (0..deep::LEN)
                        .all(|at| (value[at] ^ others[at]) & mask[at] & other_mask[at] == 0)
                },
            )
    }

    pub(super) fn matches(&self, key: &Key, deep: impl FnOnce() -> DeepKey) -> bool {
        zip(*key, self.mask, |word, mask| word & mask) == self.value
            && self.deep.as_deref().is_none_or(|[value, mask]| {
                deep().bytes.iter().zip(mask).map(|(byte, mask)| byte & mask).eq(*value)
            })
    }

    /// The narrowest pattern over a key that matches every frame that either matches.
    pub(super) fn hull(self, other: &Self) -> Self {
        let shared = zip(self.mask, other.mask, |one, other| one & other);
        let agreed = zip(self.value, other.value, |one, other| !(one ^ other));
        let mask = zip(shared, agreed, |shared, agreed| shared & agreed);
        Self { value: zip(self.value, mask, |value, mask| value & mask), mask, deep: None }
    }

    /// All the ways to match `pattern`. No frame matches two of them.
    pub(super) fn all_of(pattern: &[Condition]) -> Result<Vec<Self>, RuleError> {
        let mut ways = vec![Self::default()];
        for condition in pattern {
            if condition.is_inner && condition.layer().is_tunnel() {
                return Err(RuleError::NestedTunnel);
            }
            let level = if condition.is_inner { deep::INNER } else { 0 };
            let layer = Self::of_layer(condition.layer(), level);
            let choices = match &condition.test {
                Some(test) => Self::of_test(test, level)?,
                None => vec![Self::default()],
            };
            ways = (ways.iter())
                .flat_map(|way| choices.iter().filter_map(|choice| way.and(choice)?.and(&layer)))
                .take(MAX_ALTERNATIVES + 1)
                .collect();
            if ways.len() > MAX_ALTERNATIVES {
                return Err(RuleError::RangesTooRagged);
            }
        }
        if ways.is_empty() { Err(RuleError::Contradiction) } else { Ok(ways) }
    }

    fn and(&self, other: &Self) -> Option<Self> {
        let union = |one, other| zip(one, other, |one, other| one | other);
        let deep = || match (self.deep.as_deref(), other.deep.as_deref()) {
            (Some(one), Some(other)) => {
                Some([0, 1].map(|half| std::array::from_fn(|at| one[half][at] | other[half][at])))
            }
            (one, other) => one.or(other).copied(),
        };
        self.overlaps(other).then(|| Self {
            value: union(self.value, other.value),
            mask: union(self.mask, other.mask),
            deep: deep().map(Box::new),
        })
    }

    /// `level` is 0 for an outer layer, and else [`deep::INNER`].
    fn of_layer(layer: Layer, level: usize) -> Self {
        let (tags, versions) = (has::TAG | has::INNER_TAG, has::IPV4 | has::IPV6);
        let part = |part, mask| Self::of_bytes(level + at::HAS, &[part], &[mask]);
        let extra = |part| Self::of_bytes(level + deep::at::HAS, &[part], &[part]);
        let carried = |protocol| Self::of_bytes(level + at::PROTOCOL, &[protocol], &[u8::MAX]);
        let tunnel =
            |kind| Self::of_bytes(deep::at::TUNNEL, &[deep::tunnel_number(kind)], &[u8::MAX]);
        let both = |one: Self, other: Self| one.and(&other).expect("they look at different bits");
        match layer {
            Layer::Eth if level == 0 => Self::default(),
            Layer::Eth => extra(deep::has::ETHERNET),
            Layer::Vlan => part(has::TAG, has::TAG),
            Layer::InnerVlan => part(tags, tags),
            Layer::Ipv4 => part(has::IPV4, versions),
            Layer::Ipv6 => part(has::IPV6, versions),
            Layer::Udp => carried(protocol::UDP),
            Layer::Tcp => carried(protocol::TCP),
            Layer::Sctp => carried(protocol::SCTP),
            Layer::Esp => carried(protocol::ESP),
            Layer::Icmp => both(part(has::IPV4, versions), carried(protocol::ICMP)),
            Layer::Icmp6 => both(part(has::IPV6, versions), carried(protocol::ICMPV6)),
            Layer::Arp => both(part(0, versions), extra(deep::has::ARP)),
            Layer::IpInIp => tunnel(TunnelKind::IpInIp),
            Layer::Gre => both(carried(protocol::GRE), tunnel(TunnelKind::Gre)),
            Layer::GreKey => both(Self::of_layer(Layer::Gre, 0), extra(deep::has::TUNNEL_ID)),
            Layer::Nvgre => both(
                Self::of_layer(Layer::GreKey, 0),
                Self::of_bytes(
                    deep::at::TUNNEL_PROTOCOL,
                    &ether_type::BRIDGED.to_be_bytes(),
                    &[u8::MAX; 2],
                ),
            ),
            Layer::Vxlan => both(carried(protocol::UDP), tunnel(TunnelKind::Vxlan)),
            Layer::VxlanGpe => both(carried(protocol::UDP), tunnel(TunnelKind::VxlanGpe)),
            Layer::Geneve => both(carried(protocol::UDP), tunnel(TunnelKind::Geneve)),
            Layer::Gtpu => both(carried(protocol::UDP), tunnel(TunnelKind::GtpU)),
            Layer::Pppoe => both(part(0, versions), tunnel(TunnelKind::Pppoe)),
            Layer::Mpls => extra(deep::has::LABEL),
        }
    }

    fn of_test(Test { info, values, mask }: &Test, level: usize) -> Result<Vec<Self>, RuleError> {
        if (values.start() | values.end() | mask) > info.every_bit() {
            return Err(RuleError::TooWide(info.layer.name(), info.name, info.bits));
        }
        let (mut first, last, mut ways) = (values.start() & mask, values.end() & mask, Vec::new());
        while first <= last {
            // The longest aligned run that starts at `first` and stays within the range.
            let fitting = (last - first).checked_add(1).map_or(128, u128::ilog2);
            let free = first.trailing_zeros().min(fitting).min(info.bits);
            let prefix = info.prefix(info.bits - free);
            if first & !mask == 0 {
                ways.push(Self::of_bits(*info, level, first, prefix & mask));
            }
            let Some(next) = (first | info.every_bit() & !prefix).checked_add(1) else { break };
            first = next;
        }
        if info.layer.is_transport() && *mask != 0 {
            let (place, part) = if info.is_extra() {
                (deep::at::HAS, deep::has::TRANSPORT)
            } else {
                (at::HAS, has::PORTS)
            };
            let header = Self::of_bytes(level + place, &[part], &[part]);
            ways = ways.iter().filter_map(|way| way.and(&header)).collect();
        }
        Ok(ways)
    }

    fn of_bytes(offset: usize, value: &[u8], mask: &[u8]) -> Self {
        let Some(offset) = offset.checked_sub(key::LEN) else {
            return Self { value: place(offset, value), mask: place(offset, mask), deep: None };
        };
        let mut deep = Box::new([[0; deep::LEN]; 2]);
        for (key, bytes) in deep.iter_mut().zip([value, mask]) {
            key[offset..offset + bytes.len()].copy_from_slice(bytes);
        }
        Self { deep: Some(deep), ..Self::default() }
    }

    fn of_bits(info: FieldInfo, level: usize, value: u128, mask: u128) -> Self {
        let skipped = 16 - (info.bits + info.shift).div_ceil(8) as usize;
        let [value, mask] = [value, mask].map(|bits| (bits << info.shift).to_be_bytes());
        Self::of_bytes(level + info.offset, &value[skipped..], &mask[skipped..])
    }
}

fn place(offset: usize, bytes: &[u8]) -> Key {
    let mut key = [0; 8 * WORDS];
    key[offset..offset + bytes.len()].copy_from_slice(bytes);
    Key::from_bytes(&key)
}

fn zip(one: Key, other: Key, combine: impl Fn(u64, u64) -> u64) -> Key {
    Key(std::array::from_fn(|word| combine(one.0[word], other.0[word])))
}
