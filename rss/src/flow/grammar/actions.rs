//! The actions of a rule's text.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use pollmode_mbuf::header::{IpVersion, MacAddr, ether_type, protocol};
use pollmode_mbuf::meter::Profile;

use super::{Parsed, StoredHeaders, Words};
use crate::flow::{Action, Field, FieldValue, Rewrite};
use crate::{RssFields, RssFunction, RssOnly};

const REWRITES: [&str; 23] = [
    "set_mac_src",
    "set_mac_dst",
    "mac_swap",
    "set_ipv4_src",
    "set_ipv4_dst",
    "set_ipv6_src",
    "set_ipv6_dst",
    "set_tp_src",
    "set_tp_dst",
    "set_ttl",
    "dec_ttl",
    "set_ipv4_dscp",
    "set_ipv6_dscp",
    "modify_field",
    "of_push_vlan",
    "of_pop_vlan",
    "of_set_vlan_vid",
    "of_set_vlan_pcp",
    "vxlan_encap",
    "vxlan_decap",
    "nvgre_decap",
    "raw_encap",
    "raw_decap",
];

/// Makes the change that sets a field to a value.
type Setter = fn(u128) -> Rewrite;

/// The fields of `modify_field`, each with its bits.
const MODIFIABLE: [(&str, u32, Setter); 15] = [
    ("mac_src", 48, |value| Rewrite::SourceMac(of_bits(value))),
    ("mac_dst", 48, |value| Rewrite::DestinationMac(of_bits(value))),
    ("vlan_id", 12, |value| Rewrite::VlanId(value as u16)),
    ("ipv4_dscp", 6, |value| Rewrite::Dscp(value as u8, IpVersion::V4)),
    ("ipv4_ttl", 8, |value| Rewrite::Ttl(value as u8, Some(IpVersion::V4))),
    ("ipv4_src", 32, |value| Rewrite::SourceIp(of_bits::<Ipv4Addr>(value).into())),
    ("ipv4_dst", 32, |value| Rewrite::DestinationIp(of_bits::<Ipv4Addr>(value).into())),
    ("ipv6_dscp", 6, |value| Rewrite::Dscp(value as u8, IpVersion::V6)),
    ("ipv6_hoplimit", 8, |value| Rewrite::Ttl(value as u8, Some(IpVersion::V6))),
    ("ipv6_src", 128, |value| Rewrite::SourceIp(Ipv6Addr::from(value).into())),
    ("ipv6_dst", 128, |value| Rewrite::DestinationIp(Ipv6Addr::from(value).into())),
    ("tcp_port_src", 16, |value| Rewrite::SourcePort(value as u16, Some(protocol::TCP))),
    ("tcp_port_dst", 16, |value| Rewrite::DestinationPort(value as u16, Some(protocol::TCP))),
    ("udp_port_src", 16, |value| Rewrite::SourcePort(value as u16, Some(protocol::UDP))),
    ("udp_port_dst", 16, |value| Rewrite::DestinationPort(value as u16, Some(protocol::UDP))),
];

fn of_bits<T: FieldValue>(value: u128) -> T {
    T::from_wide(value)
}

impl Words<'_> {
    pub(super) fn action(
        &mut self,
        actions: &mut Vec<Action>,
        stored: &StoredHeaders,
    ) -> Parsed<()> {
        let kinds = [
            Action::Count,
            Action::Mark(0),
            Action::Flag,
            Action::Age(Duration::ZERO),
            Action::Meter(Profile::SingleRate { cir: 0, cbs: 0, ebs: 0 }, None),
            Action::Drop,
            Action::Queue(0),
            Action::rss(RssFields::empty(), Vec::new()),
            Action::Jump(0),
        ];
        let is_allowed = |kind: &Action| !actions.iter().any(|earlier| earlier.excludes(kind));
        if is_allowed(&Action::Port(0))
            && let Some(name) = self.choice(&["port_id", "represented_port"])
        {
            self.expect(if name == "port_id" { "id" } else { "ethdev_port_id" })?;
            actions.push(Action::Port(self.port().ok_or_else(|| self.error())?));
            return Ok(());
        }
        let mut allowed = kinds.into_iter().filter(is_allowed);
        let Some(mut action) = allowed.find(|kind| self.accept(kind.name())) else {
            let Some(name) = self.choice(&REWRITES) else { return self.expect("void") };
            match (self.rewrite(name, stored)?, actions.last_mut()) {
                // What is left between the two need not be a frame.
                (
                    Rewrite::Replace(0, new),
                    Some(Action::Rewrite(Rewrite::Replace(1.., headers))),
                ) if headers.is_empty() && !new.is_empty() => *headers = new,
                (rewrite, _) => actions.push(Action::Rewrite(rewrite)),
            }
            return Ok(());
        };
        // As in DPDK, a number that is left out is 0.
        match &mut action {
            Action::Mark(mark) if self.accept("id") => *mark = self.number()?,
            Action::Age(timeout) => {
                *timeout = Duration::from_secs(self.named("timeout", 24)? as u64);
            }
            Action::Meter(profile, yellow_dscp) => {
                *profile = self.profile()?;
                *yellow_dscp = self.optional("yellow_dscp", 6)?.map(|dscp| dscp as u8);
            }
            Action::Jump(group) if self.accept("group") => *group = self.number()?,
            Action::Queue(queue) if self.accept("index") => {
                *queue = self.queue().ok_or_else(|| self.error())?;
            }
            Action::Rss { .. } => self.rss(&mut action)?,
            _ => {}
        }
        actions.push(action);
        Ok(())
    }

    fn profile(&mut self) -> Parsed<Profile> {
        let (cir, cbs) = (self.named("cir", 64)? as u64, self.named("cbs", 64)? as u64);
        Ok(match self.optional("pir", 64)? {
            Some(pir) => {
                Profile::TwoRate { cir, cbs, pir: pir as u64, pbs: self.named("pbs", 64)? as u64 }
            }
            None => {
                Profile::SingleRate { cir, cbs, ebs: self.optional("ebs", 64)?.unwrap_or(0) as u64 }
            }
        })
    }

    /// As [`named`](Self::named), if the keyword is there.
    fn optional(&mut self, keyword: &'static str, bits: u32) -> Parsed<Option<u128>> {
        self.accept(keyword).then(|| self.bounded(bits).ok_or_else(|| self.error())).transpose()
    }

    fn port(&mut self) -> Option<u16> {
        let Some(names) = self.port_names else { return self.bounded(16).map(|id| id as u16) };
        self.take("<a port's name>", |word| {
            names.iter().position(|&name| name == word)?.try_into().ok()
        })
    }

    /// Reads `keyword` and a number of so many bits.
    fn named(&mut self, keyword: &'static str, bits: u32) -> Parsed<u128> {
        self.expect(keyword)?;
        self.bounded(bits).ok_or_else(|| self.error())
    }

    fn address<T: FieldValue>(&mut self, keyword: &'static str, field: Field<T>) -> Parsed<T> {
        self.expect(keyword)?;
        self.value(field.0).map(of_bits)
    }

    fn rewrite(&mut self, name: &str, stored: &StoredHeaders) -> Parsed<Rewrite> {
        Ok(match name {
            "set_mac_src" => {
                Rewrite::SourceMac(self.address::<MacAddr>("mac_addr", Field::ETH_SRC)?)
            }
            "set_mac_dst" => Rewrite::DestinationMac(self.address("mac_addr", Field::ETH_DST)?),
            "mac_swap" => Rewrite::SwapMacs,
            "set_ipv4_src" => Rewrite::SourceIp(self.address("ipv4_addr", Field::IPV4_SRC)?.into()),
            "set_ipv4_dst" => {
                Rewrite::DestinationIp(self.address("ipv4_addr", Field::IPV4_DST)?.into())
            }
            "set_ipv6_src" => Rewrite::SourceIp(self.address("ipv6_addr", Field::IPV6_SRC)?.into()),
            "set_ipv6_dst" => {
                Rewrite::DestinationIp(self.address("ipv6_addr", Field::IPV6_DST)?.into())
            }
            "set_tp_src" => Rewrite::SourcePort(self.named("port", 16)? as u16, None),
            "set_tp_dst" => Rewrite::DestinationPort(self.named("port", 16)? as u16, None),
            "set_ttl" => Rewrite::Ttl(self.named("ttl_value", 8)? as u8, None),
            "dec_ttl" => Rewrite::DecrementTtl,
            "set_ipv4_dscp" => Rewrite::Dscp(self.named("dscp_value", 6)? as u8, IpVersion::V4),
            "set_ipv6_dscp" => Rewrite::Dscp(self.named("dscp_value", 6)? as u8, IpVersion::V6),
            "modify_field" => self.modify_field()?,
            "of_push_vlan" if self.word() == "/" => Rewrite::PushVlan(ether_type::VLAN),
            "of_push_vlan" => Rewrite::PushVlan(self.named("ethertype", 16)? as u16),
            "of_pop_vlan" => Rewrite::PopVlan,
            "of_set_vlan_vid" => Rewrite::VlanId(self.named("vlan_vid", 12)? as u16),
            "of_set_vlan_pcp" => Rewrite::VlanPriority(self.named("vlan_pcp", 3)? as u8),
            "vxlan_decap" => Rewrite::VxlanDecap,
            "nvgre_decap" => Rewrite::NvgreDecap,
            "vxlan_encap" if self.word() == "/" => Rewrite::Replace(0, stored.vxlan.clone()),
            "vxlan_encap" => Rewrite::Replace(0, self.vxlan()?),
            "raw_decap" if self.accept("size") => {
                Rewrite::Replace(self.bounded(16).ok_or_else(|| self.error())? as u16, Vec::new())
            }
            "raw_decap" => Rewrite::Replace(self.raw(&stored.decap)?.len() as u16, Vec::new()),
            _ => Rewrite::Replace(0, self.raw(&stored.encap)?),
        })
    }

    /// Headers that follow, or else those that were stored under an index.
    fn raw(&mut self, stored: &std::collections::BTreeMap<u32, Vec<u8>>) -> Parsed<Vec<u8>> {
        let index = match self.word() {
            "/" => 0,
            _ if self.accept("index") => self.number()?,
            _ => return self.headers(),
        };
        Ok(stored.get(&index).cloned().unwrap_or_default())
    }

    /// A whole field is set to a value.
    fn modify_field(&mut self) -> Parsed<Rewrite> {
        ["op", "set", "dst_type"].into_iter().try_for_each(|word| self.expect(word))?;
        let field = MODIFIABLE.iter().find(|(name, ..)| self.accept(name));
        let &(_, bits, setter) = field.ok_or_else(|| self.error())?;
        ["src_type", "value", "src_value"].into_iter().try_for_each(|word| self.expect(word))?;
        // DPDK takes the field's bytes, in the order of the wire.
        let value = self.take("<the field's bytes, in hexadecimal>", |word| {
            let digits = word.trim_start_matches("0x");
            let is_whole =
                digits.len() == 2 * bits.div_ceil(8) as usize && !digits.starts_with('+');
            u128::from_str_radix(digits, 16)
                .ok()
                .filter(|value| is_whole && value >> (bits - 1) <= 1)
        });
        let value = value.ok_or_else(|| self.error())?;
        self.expect("width")?;
        let width =
            self.take("<the field's bits>", |word| (word.parse() == Ok(bits)).then_some(()));
        width.map(|()| setter(value)).ok_or_else(|| self.error())
    }

    fn rss(&mut self, action: &mut Action) -> Parsed<()> {
        let Action::Rss { fields, queues, options, uses_port_table } = action else {
            return Ok(());
        };
        loop {
            if self.accept("types") {
                while !self.accept("end") {
                    if let Some((_, more)) =
                        RssFields::NAMES.iter().find(|(name, _)| self.accept(name))
                    {
                        *fields |= *more;
                    } else {
                        let only = RssOnly::NAMES.into_iter().find(|(name, _)| self.accept(name));
                        options.only |= only.ok_or_else(|| self.error())?.1;
                    }
                }
            } else if self.accept("queues") {
                queues.extend(std::iter::from_fn(|| self.queue()));
                *uses_port_table = queues.is_empty();
                self.expect("end")?;
            } else if self.accept("func") {
                let function = RssFunction::NAMES.into_iter().find(|(name, _)| self.accept(name));
                options.function = function.ok_or_else(|| self.error())?.1;
            } else if self.accept("level") {
                options.inner = self.choice(&["0", "1", "2"]).ok_or_else(|| self.error())? == "2";
            } else {
                break;
            }
        }
        if fields.is_empty() {
            *fields = RssFields::IP;
        }
        Ok(())
    }
}
