//! The headers that an action adds, written as a pattern's items or as testpmd's `set vxlan`.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use pollmode_mbuf::header::{MacAddr, ether_type, gre, protocol, tunnel_port};

use super::{ParseRuleError, Parsed, Words};
use crate::flow::field::Test;
use crate::flow::{Condition, Field, Layer};

/// What testpmd's `set vxlan`, `set raw_encap` and `set raw_decap` have stored for the rules that follow.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct StoredHeaders {
    pub(super) vxlan: Vec<u8>,
    pub(super) encap: BTreeMap<u32, Vec<u8>>,
    pub(super) decap: BTreeMap<u32, Vec<u8>>,
}

impl StoredHeaders {
    /// Reads one of those commands, from the word after `set` on.
    pub fn set(&mut self, text: &str) -> Result<(), ParseRuleError> {
        let mut words = Words::new(text);
        if words.choice(&["vxlan", "vxlan-with-vlan", "vxlan-tos-ttl"]).is_some() {
            let headers = words.vxlan()?;
            return words.end(headers).map(|headers| self.vxlan = headers);
        }
        let kind = words.choice(&["raw_encap", "raw_decap"]).ok_or_else(|| words.error())?;
        let (index, headers) = (words.bounded(3).unwrap_or(0) as u32, words.headers()?);
        let stored = if kind == "raw_encap" { &mut self.encap } else { &mut self.decap };
        stored.insert(index, words.end(headers)?);
        Ok(())
    }
}

impl Words<'_> {
    /// Reads `ITEM / ... / end_set`.
    pub(super) fn headers(&mut self) -> Parsed<Vec<u8>> {
        let mut items = Vec::new();
        while !self.accept("end_set") {
            // They begin with Ethernet's. An inner IP header would not get its length and its checksum.
            let is_first = items.is_empty();
            self.item_among(&mut items, |layer, is_inner| match layer {
                Layer::Eth => true,
                Layer::Vlan | Layer::InnerVlan => !is_first,
                _ => !is_first && !is_inner && blank(layer).is_some(),
            })?;
            self.expect("/")?;
        }
        Ok(build(&items))
    }

    /// Reads the pairs of `set vxlan`, in any order. Both ends must have an IP address.
    pub(super) fn vxlan(&mut self) -> Parsed<Vec<u8>> {
        let mut fields = Vec::new();
        let (mut is_ipv6, mut has_ends) = (false, [false; 2]);
        loop {
            let info = match self.choice(&[
                "ip-version",
                "vni",
                "udp-src",
                "udp-dst",
                "ip-src",
                "ip-dst",
                "ip-tos",
                "ip-ttl",
                "vlan-tci",
                "eth-src",
                "eth-dst",
            ]) {
                None if has_ends == [true; 2] => break,
                None => return Err(self.error()),
                // The addresses tell the version.
                Some("ip-version") => {
                    let versions = ["ipv4", "ipv6"];
                    let open = if has_ends == [false; 2] {
                        &versions
                    } else {
                        &versions[usize::from(is_ipv6)..][..1]
                    };
                    is_ipv6 = self.choice(open).ok_or_else(|| self.error())? == "ipv6";
                    continue;
                }
                Some(end @ ("ip-src" | "ip-dst")) => {
                    if has_ends == [false; 2] {
                        is_ipv6 |= self.word().contains(':');
                    }
                    let nth = usize::from(end == "ip-dst");
                    has_ends[nth] = true;
                    [
                        [Field::<Ipv4Addr>::IPV4_SRC.0, Field::IPV4_DST.0],
                        [Field::IPV6_SRC.0, Field::IPV6_DST.0],
                    ][usize::from(is_ipv6)][nth]
                }
                Some("vni") => Field::VXLAN_VNI.0,
                Some("udp-src") => Field::UDP_SRC.0,
                Some("udp-dst") => Field::UDP_DST.0,
                Some("ip-tos") => Field::IPV4_TOS.0,
                Some("ip-ttl") => Field::IPV4_TTL.0,
                Some("vlan-tci") => Field::VLAN_TCI.0,
                Some("eth-src") => Field::<MacAddr>::ETH_SRC.0,
                Some(_) => Field::ETH_DST.0,
            };
            fields.push((info, self.value(info)?));
        }
        let has_tag = fields.iter().any(|(info, _)| info.layer == Layer::Vlan);
        let ip = if is_ipv6 { Layer::Ipv6 } else { Layer::Ipv4 };
        let layers = [Layer::Eth, Layer::Vlan, ip, Layer::Udp, Layer::Vxlan];
        let mut items = Vec::new();
        for layer in layers.into_iter().filter(|&layer| has_tag || layer != Layer::Vlan) {
            items.push(layer.into());
            for &(info, value) in &fields {
                let info = match (info.name, is_ipv6) {
                    ("tos", true) => Field::IPV6_TC.0,
                    ("ttl", true) => Field::IPV6_HOP.0,
                    _ => info,
                };
                items.extend(
                    (info.layer == layer).then(|| Test::of(info, value..=value, info.every_bit())),
                );
            }
        }
        Ok(build(&items))
    }
}

/// A header with its usual values, if it can be added.
fn blank(layer: Layer) -> Option<Vec<u8>> {
    let (start, len): (&[u8], _) = match layer {
        Layer::Eth => (&[], 14),
        Layer::Vlan | Layer::InnerVlan | Layer::Gre | Layer::GreKey => (&[], 4),
        Layer::Ipv4 => (&[0x45, 0, 0, 0, 0, 0, 0, 0, 64], 20),
        Layer::Ipv6 => (&[0x60, 0, 0, 0, 0, 0, 0, 64], 40),
        Layer::Udp => (&[], 8),
        Layer::Nvgre => (&[gre::HAS_KEY, 0, 0x65, 0x58], 8),
        Layer::Vxlan => (&[0x08], 8),
        Layer::VxlanGpe => (&[0x0c, 0, 0, 3], 8),
        Layer::Geneve => (&[0, 0, 0x65, 0x58], 8),
        Layer::Gtpu => (&[0x30, 0xff], 8),
        Layer::Pppoe => (&[0x11, 0, 0, 0, 0, 0, 0, 0x21], 8),
        Layer::Mpls => (&[0, 0, 1, 64], 4),
        _ => return None,
    };
    let mut header = start.to_vec();
    header.resize(len, 0);
    Some(header)
}

/// Where `layer` says what follows it, and what it says there for `next`.
fn link(layer: Layer, next: Layer) -> Option<(usize, Vec<u8>)> {
    let kind = match next {
        Layer::Eth => Some(ether_type::BRIDGED),
        Layer::Vlan | Layer::InnerVlan => Some(ether_type::VLAN),
        Layer::Ipv4 => Some(ether_type::IPV4),
        Layer::Ipv6 => Some(ether_type::IPV6),
        Layer::Mpls => Some(ether_type::MPLS),
        Layer::Pppoe => Some(ether_type::PPPOE_SESSION),
        _ => None,
    };
    let half = |place, value: u16| Some((place, value.to_be_bytes().to_vec()));
    let ip_protocol = if layer == Layer::Ipv4 { 9 } else { 6 };
    match (layer, next) {
        (Layer::Eth, _) => half(12, kind?),
        (Layer::Gre, Layer::GreKey) => Some((0, vec![gre::HAS_KEY])),
        (Layer::Vlan | Layer::InnerVlan | Layer::Gre | Layer::Geneve, _) => half(2, kind?),
        (Layer::Ipv4 | Layer::Ipv6, Layer::Udp) => Some((ip_protocol, vec![protocol::UDP])),
        (Layer::Ipv4 | Layer::Ipv6, Layer::Gre | Layer::Nvgre) => {
            Some((ip_protocol, vec![protocol::GRE]))
        }
        (Layer::VxlanGpe, Layer::Mpls) => Some((3, vec![5])),
        (Layer::Pppoe, Layer::Mpls) => half(6, 0x281),
        (Layer::Udp, Layer::Vxlan) => half(2, tunnel_port::VXLAN),
        (Layer::Udp, Layer::VxlanGpe) => half(2, tunnel_port::VXLAN_GPE),
        (Layer::Udp, Layer::Geneve) => half(2, tunnel_port::GENEVE),
        (Layer::Udp, Layer::Gtpu) => half(2, tunnel_port::GTP_U),
        (Layer::Udp, Layer::Mpls) => half(2, tunnel_port::MPLS),
        _ => None,
    }
}

/// The headers of `items`, each of which says what follows it unless a field does.
fn build(items: &[Condition]) -> Vec<u8> {
    let (mut bytes, mut start) = (Vec::new(), 0);
    for (nth, item) in items.iter().enumerate() {
        if let Some(test) = &item.test {
            test.info.write_to_header(&mut bytes[start..], *test.values.start());
            continue;
        }
        start = bytes.len();
        bytes.extend(blank(item.layer()).unwrap_or_default());
        let later =
            items[nth + 1..].iter().filter(|item| item.test.is_none()).map(Condition::layer);
        // GRE says both that it has a key, and what follows that.
        let named = 1 + usize::from(later.clone().next() == Some(Layer::GreKey));
        for (place, value) in later.take(named).filter_map(|next| link(item.layer(), next)) {
            bytes[start + place..][..value.len()].copy_from_slice(&value);
        }
    }
    bytes
}
