//! UDP frames with valid checksums. Every byte is written, so nothing that a buffer held can leave with one.

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use pollmode::checksum::Sum;
use pollmode::header::{Frame, Header, Ipv4, MacAddr, Udp, protocol};
use pollmode::{Burst, Cache};

use super::destinations::{Destination, Destinations, Sequence};

pub const FCS: usize = 4;
const SHORTEST: u16 = 64;
const LONGEST: u16 = 16_383;

/// Flows cycle through the unprivileged ports and through addresses. The two counts are coprime, so every pair
/// occurs.
pub(super) const PORTS: u32 = 65_536 - 1024;
pub(super) const ADDRESSES: u32 = 251;

/// The length of a frame, with its FCS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Size {
    /// Seven of 64 bytes, four of 594 and one of 1518.
    Imix,
    #[serde(untagged)]
    Bytes(u16),
}

impl Size {
    /// The sizes in the order in which they are sent. None is under `least`.
    pub fn cycle(self, least: usize) -> Vec<usize> {
        match self {
            Self::Bytes(size) => vec![size.into()],
            Self::Imix => [64, 594, 64, 64, 594, 64, 1518, 64, 594, 64, 64, 594]
                .map(|size| least.max(size))
                .into(),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(size @ SHORTEST..=LONGEST) => Ok(Self::Bytes(size)),
            _ if text.eq_ignore_ascii_case("imix") => Ok(Self::Imix),
            _ => {
                Err(format!("expected {SHORTEST} to {LONGEST} bytes, counting the FCS, or `imix`"))
            }
        }
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(size) => size.fmt(f),
            Self::Imix => "imix".fmt(f),
        }
    }
}

/// Where frames come from and go to. Each pair has the source first.
#[derive(Clone, Copy, Debug)]
pub struct Endpoints {
    pub macs: [MacAddr; 2],
    pub addresses: [IpAddr; 2],
    /// Whether flows from that end may use the addresses after its own.
    pub varies: [bool; 2],
    pub ports: [u16; 2],
    pub vlan: Option<u16>,
    pub flows: u32,
}

impl Endpoints {
    /// The endpoints of the reverse direction. Its flows also vary their source.
    pub fn reversed(mut self) -> Self {
        self.macs.reverse();
        self.addresses.reverse();
        self.varies.reverse();
        self
    }

    /// The size of a frame with so much payload.
    pub fn size_with(&self, payload: usize) -> usize {
        self.frame(0).len() + payload + FCS
    }

    /// The bytes of `frame`, with the tag if there is one.
    pub(super) fn tagged(&self, frame: Frame<'_>) -> Vec<u8> {
        self.vlan.map_or(frame, |id| frame.vlan(id)).to_vec()
    }

    /// The first flow's frame, with no checksums and no IP flags.
    pub fn frame(&self, payload: usize) -> Vec<u8> {
        let [source, destination] =
            [0, 1].map(|end| SocketAddr::new(self.addresses[end], self.ports[end]));
        let zeros = vec![0; payload];
        let udp = Frame::udp(source, destination, &zeros).between(self.macs[0], self.macs[1]);
        let mut frame = self.tagged(udp);
        let udp_at = frame.len() - payload - Udp::LEN;
        Udp::at_mut(&mut frame, udp_at).expect("the frame has its headers").checksum.set(0);
        if source.is_ipv4() {
            let ip = Ipv4::at_mut(&mut frame, udp_at - Ipv4::LEN).expect("it is IPv4");
            ip.flags_offset.set(0);
            ip.checksum.set(0);
        }
        frame
    }
}

/// One size of frame, with the partial checksums of the fields that all flows share.
struct Template {
    bytes: Vec<u8>,
    ip_sum: u32,
    udp_sum: u32,
}

/// Where the fields that change are, and their values for the next frame.
#[derive(Clone, Copy)]
struct Flow {
    ip_checksum_at: Option<usize>,
    /// The last byte of the source address.
    host_at: usize,
    udp_at: usize,
    host: u8,
    port: u16,
    /// How many frames until the flows start again, and until the addresses do.
    left: u32,
    hosts_left: u32,
}

/// The frames of each size in turn, and the flows.
struct Rotation {
    templates: Vec<Template>,
    next_template: usize,
    next: Flow,
}

/// An endless run of frames.
pub struct Frames {
    rotation: Rotation,
    first: Flow,
    destinations: Option<Box<Sequence>>,
}

impl Frames {
    /// Frames of these sizes in turn, each of which has room for the headers. Queue `nth` of `queues` starts at its
    /// own offset in the flows, so that even a short run covers them all.
    pub fn new(
        endpoints: &Endpoints,
        destinations: Option<&Destinations>,
        sizes: &[usize],
        (nth, queues): (u64, u64),
    ) -> Self {
        let (udp_at, is_ipv4) =
            (endpoints.frame(0).len() - Udp::LEN, endpoints.addresses[0].is_ipv4());
        let addresses_at = udp_at - if is_ipv4 { 8 } else { 32 };
        let host_at = addresses_at + if is_ipv4 { 3 } else { 15 };
        let template = |&size: &usize| {
            let mut bytes = endpoints.frame(size - endpoints.size_with(0));
            bytes[host_at] = 0;
            bytes[udp_at..udp_at + 2].fill(0);
            if destinations.is_some() {
                // The destination address lies between the source's and the ports.
                bytes[host_at + 1..udp_at + 4].fill(0);
            }
            let rest_of_pseudo_header = [0, protocol::UDP, bytes[udp_at + 4], bytes[udp_at + 5]];
            let udp_sum = !Sum::of(&rest_of_pseudo_header).and(&bytes[addresses_at..]).checksum();
            let ip_sum = !Sum::of(&bytes[udp_at - Ipv4::LEN..udp_at]).checksum();
            Template { bytes, ip_sum: ip_sum.into(), udp_sum: udp_sum.into() }
        };
        let first = Flow {
            ip_checksum_at: is_ipv4.then_some(udp_at - 10),
            host_at,
            udp_at,
            host: endpoints.frame(0)[host_at],
            port: endpoints.ports[0],
            left: endpoints.flows,
            hosts_left: if endpoints.varies[0] { ADDRESSES } else { 1 },
        };
        let mut next = first;
        (0..u64::from(first.left) * nth / queues).for_each(|_| next.advance(&first));
        let templates = sizes.iter().map(template).collect();
        Self {
            rotation: Rotation { templates, next_template: 0, next },
            first,
            destinations: destinations.map(|lists| Box::new(Sequence::new(lists, nth, queues))),
        }
    }

    /// The size of the frame that comes after `skipped` more.
    #[inline]
    pub fn size_after(&self, skipped: usize) -> usize {
        let Rotation { templates, next_template, .. } = &self.rotation;
        templates[(next_template + skipped) % templates.len()].bytes.len() + FCS
    }

    /// Puts up to `count` frames in the empty `burst`. Each payload begins with what `stamp` gives, an
    /// even number of bytes that it has room for.
    #[inline]
    pub fn fill<const N: usize>(
        &mut self,
        burst: &mut Burst,
        cache: &mut Cache,
        count: usize,
        mut stamp: impl FnMut() -> [u8; N],
    ) {
        let first = &self.first;
        match self.destinations.as_deref_mut() {
            None => self.rotation.fill(
                burst,
                cache,
                count,
                #[inline(always)]
                |flow, frame, template| {
                    flow.finish(frame, template, &stamp(), [0, 0]);
                    flow.advance(first);
                },
            ),
            Some(destinations) => self.rotation.fill(
                burst,
                cache,
                count,
                #[inline(always)]
                |flow, frame, template| {
                    let destination = destinations.take();
                    let sums = flow.write_destination(frame, destination);
                    flow.finish(frame, template, &stamp(), sums);
                    if destination.ends_turn {
                        flow.advance(first);
                    }
                },
            ),
        }
    }
}

impl Rotation {
    /// Puts up to `count` copies of the templates in the empty `burst`, and has `finish` complete each.
    #[inline(always)]
    fn fill(
        &mut self,
        burst: &mut Burst,
        cache: &mut Cache,
        count: usize,
        mut finish: impl FnMut(&mut Flow, &mut [u8], &Template),
    ) {
        // A copy, so that it can stay in registers.
        let mut flow = self.next;
        burst.set_limit(count);
        match &self.templates[..] {
            _ if count == 0 => {}
            [only] if only.bytes.len() <= cache.data_room() => {
                let (bytes, len) = (&only.bytes[..], only.bytes.len());
                cache.alloc_burst_unzeroed(burst, len);
                // Up to 64 bytes, two overlapping moves from registers beat a call to `memcpy`.
                if let (Some(&front), Some(&back), ..=64) =
                    (bytes.first_chunk::<32>(), bytes.last_chunk::<32>(), len)
                {
                    burst.edit_headers(
                        #[inline(always)]
                        |frame| {
                            frame[len - 32..len].copy_from_slice(&back);
                            frame[..32].copy_from_slice(&front);
                            finish(&mut flow, frame, only);
                        },
                    );
                } else {
                    burst.edit_headers(|frame| {
                        frame.copy_from_slice(bytes);
                        finish(&mut flow, frame, only);
                    });
                }
            }
            all => {
                while burst.room() > 0
                    && let Some(mut packet) = cache.alloc_copy(&all[self.next_template].bytes)
                {
                    finish(&mut flow, packet.data_mut(), &all[self.next_template]);
                    self.next_template = (self.next_template + 1) % all.len();
                    let pushed = burst.push(packet);
                    debug_assert!(pushed.is_ok(), "there was room");
                }
            }
        }
        self.next = flow;
    }
}

impl Flow {
    /// Returns what the address and the port add to the checksums.
    #[inline(always)]
    fn write_destination(&self, frame: &mut [u8], to: Destination) -> [u32; 2] {
        let halves = |word: u32| (word >> 16) + (word & 0xffff);
        let address_sum = if self.ip_checksum_at.is_some() {
            frame[self.udp_at - 4..self.udp_at].copy_from_slice(&(to.address as u32).to_be_bytes());
            halves(to.address as u32)
        } else {
            frame[self.udp_at - 16..self.udp_at].copy_from_slice(&to.address.to_be_bytes());
            (0..4).map(|word| halves((to.address >> (32 * word)) as u32)).sum()
        };
        frame[self.udp_at + 2..self.udp_at + 4].copy_from_slice(&to.port.to_be_bytes());
        [address_sum, to.port.into()]
    }

    /// Writes this flow's fields and checksums into a copy of `template`, which lacked a destination with these sums.
    #[inline(always)]
    fn finish(
        &self,
        frame: &mut [u8],
        template: &Template,
        stamp: &[u8],
        [address_sum, port_sum]: [u32; 2],
    ) {
        let (addresses, ports) =
            (u32::from(self.host) + address_sum, u32::from(self.port) + port_sum);
        frame[self.host_at] = self.host;
        if let Some(at) = self.ip_checksum_at {
            frame[at..at + 2].copy_from_slice(&(!fold(template.ip_sum + addresses)).to_be_bytes());
        }
        let stamp_sum: u32 =
            stamp.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
        let checksum = !fold(template.udp_sum + addresses + ports + stamp_sum);
        let udp = &mut frame[self.udp_at..self.udp_at + Udp::LEN + stamp.len()];
        udp[..2].copy_from_slice(&self.port.to_be_bytes());
        // A UDP checksum of zero means "none".
        udp[6..8].copy_from_slice(&if checksum == 0 { u16::MAX } else { checksum }.to_be_bytes());
        udp[Udp::LEN..].copy_from_slice(stamp);
    }

    /// Moves on to the next flow.
    #[inline(always)]
    fn advance(&mut self, first: &Self) {
        (self.left, self.hosts_left) = (self.left - 1, self.hosts_left - 1);
        (self.host, self.port) =
            (self.host.wrapping_add(1), self.port.checked_add(1).unwrap_or(1024));
        if self.hosts_left == 0 || self.left == 0 {
            (self.host, self.hosts_left) = (first.host, first.hosts_left);
        }
        if self.left == 0 {
            (self.port, self.left) = (first.port, first.left);
        }
    }
}

#[inline(always)]
fn fold(sum: u32) -> u16 {
    (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
}
