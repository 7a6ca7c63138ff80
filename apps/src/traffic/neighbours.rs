//! ARP and neighbour discovery: finding the next hop, and being found.

use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use pollmode::checksum::Sum;
use pollmode::header::{Arp, Be16, Ethernet, Header, Ipv6, Layout, MacAddr, ether_type, protocol};
use pollmode::{Burst, Caches, Error, Pool, Result, RxQueue, TxQueue};

use super::frames::{Ends, ipv6_header};
use crate::signals::Interruption;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
/// A message's length up to its options.
const ND_LEN: usize = 24;
/// The hop limit that shows that no router has forwarded a message.
const ON_LINK: u8 = 255;
const SHORTEST_FRAME: usize = 60;

const ASK_EVERY: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(3);

/// What a neighbour has said, which can pass between threads without allocating.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    is_question: bool,
    /// The address that it asks about, or answers for.
    subject: IpAddr,
    sender: (MacAddr, IpAddr),
}

impl Message {
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let layout = Layout::parse(frame)?;
        if layout.ether_type == ether_type::ARP {
            let arp = Arp::at(frame, layout.link_len).filter(|arp| arp.is_ipv4_over_ethernet())?;
            let is_question = arp.operation.get() == Arp::REQUEST;
            let subject = if is_question { arp.target_ip } else { arp.sender_ip }.into();
            return Some(Self {
                is_question,
                subject,
                sender: (arp.sender_mac, arp.sender_ip.into()),
            });
        }
        let network = layout.network.filter(|network| network.protocol == protocol::ICMPV6)?;
        let ip = Ipv6::at(frame, network.offset)
            .filter(|ip| layout.ether_type == ether_type::IPV6 && ip.hop_limit == ON_LINK)?;
        let body = frame.get(network.whole_transport()?.offset..)?.first_chunk::<ND_LEN>()?;
        [SOLICITATION, ADVERTISEMENT].contains(&body[0]).then_some(Self {
            is_question: body[0] == SOLICITATION,
            subject: IpAddr::from(*body.last_chunk::<16>()?),
            sender: (Ethernet::at(frame, 0)?.source, ip.source.into()),
        })
    }
}

/// One of our ports as a host: the source of these ends.
#[derive(Clone, Copy)]
pub struct Station(pub Ends);

impl Station {
    pub fn is_asked_by(&self, message: &Message) -> bool {
        // One with no address of its own is only checking that ours is free.
        message.is_question
            && message.subject == self.0.addresses[0]
            && !message.sender.1.is_unspecified()
    }

    pub fn answer(&self, question: &Message) -> Vec<u8> {
        self.frame(question.sender, false)
    }

    /// A question about `to`, or an answer to it.
    fn frame(&self, to: (MacAddr, IpAddr), is_question: bool) -> Vec<u8> {
        let (own_mac, own) = (self.0.macs[0], self.0.addresses[0]);
        let link =
            |destination, inner| Ends { macs: [own_mac, destination], ..self.0 }.link_header(inner);
        let mut frame = if let (IpAddr::V4(own), IpAddr::V4(other)) = (own, to.1) {
            let arp = Arp {
                hardware_type: Be16::new(1),
                protocol_type: Be16::new(ether_type::IPV4),
                hardware_len: 6,
                protocol_len: 4,
                operation: Be16::new(if is_question { Arp::REQUEST } else { Arp::REPLY }),
                sender_mac: own_mac,
                sender_ip: own.octets(),
                target_mac: to.0,
                target_ip: other.octets(),
            };
            [
                &link(if is_question { MacAddr::BROADCAST } else { to.0 }, ether_type::ARP),
                arp.bytes(),
            ]
            .concat()
        } else {
            let mut ip = ipv6_header([own, to.1], protocol::ICMPV6, ND_LEN as u16 + 8, ON_LINK);
            // An answer is flagged as solicited and as overriding. The option is our link address.
            let (mut mac, mut start, mut subject, mut option) =
                (to.0, [ADVERTISEMENT, 0, 0, 0, 0x60, 0, 0, 0], ip.source, [2, 1]);
            if is_question {
                let [.., high, middle, low] = ip.destination;
                (start, subject, option) =
                    ([SOLICITATION, 0, 0, 0, 0, 0, 0, 0], ip.destination, [1, 1]);
                mac = MacAddr([0x33, 0x33, 0xff, high, middle, low]);
                ip.destination = Ipv6Addr::new(
                    0xff02,
                    0,
                    0,
                    0,
                    0,
                    1,
                    0xff00 | u16::from(high),
                    u16::from_be_bytes([middle, low]),
                )
                .octets();
            }
            let mut body = [&start[..], &subject, &option, &own_mac.0].concat();
            let pseudo_header = Sum::of(&ip.source)
                .and(&ip.destination)
                .and(ip.payload_len.get().to_be_bytes().as_slice());
            let checksum = pseudo_header.and(&[0, protocol::ICMPV6]).and(&body).checksum();
            body[2..4].copy_from_slice(&checksum.to_be_bytes());
            [&link(mac, ether_type::IPV6), ip.bytes(), &body].concat()
        };
        frame.resize(frame.len().max(SHORTEST_FRAME), 0);
        frame
    }

    /// Sends one frame, if there is room. A neighbour asks again.
    pub fn send(frame: &[u8], tx: &mut TxQueue, pool: &Pool, caches: &mut Caches) {
        let mut burst = Burst::new(1);
        if caches.of(pool).alloc_copy(frame).is_some_and(|packet| burst.push(packet).is_ok()) {
            tx.send(&mut burst, caches);
        }
    }

    /// Takes a burst from each queue and answers the questions in it. Returns the answers in it.
    pub fn listen(
        &self,
        rx: &mut [RxQueue],
        tx: &mut TxQueue,
        pool: &Pool,
        caches: &mut Caches,
    ) -> Vec<Message> {
        let (mut burst, mut answers) = (Burst::new(super::BURST), Vec::new());
        for queue in rx {
            queue.receive(&mut burst, caches);
            for message in burst.iter().filter_map(|packet| Message::parse(packet.data())) {
                if self.is_asked_by(&message) {
                    Self::send(&self.answer(&message), tx, pool, caches);
                }
                answers.extend((!message.is_question).then_some(message));
            }
            caches.free(&mut burst);
        }
        answers
    }

    /// Asks until `gateway` answers.
    pub fn resolve(
        &self,
        gateway: IpAddr,
        rx: &mut [RxQueue],
        tx: &mut TxQueue,
        pool: &Pool,
        interruption: &Interruption,
    ) -> Result<MacAddr> {
        let (start, mut asked, mut caches) = (Instant::now(), 0, Caches::new([pool]));
        while start.elapsed() < PATIENCE && !interruption.is_requested() {
            if start.elapsed() >= ASK_EVERY * asked {
                Self::send(&self.frame((MacAddr::default(), gateway), true), tx, pool, &mut caches);
                asked += 1;
            }
            tx.reap(&mut caches);
            if let Some(answer) = self
                .listen(rx, tx, pool, &mut caches)
                .iter()
                .find(|answer| answer.subject == gateway)
            {
                return Ok(answer.sender.0);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        let silent = Error::runtime(format!(
            "the gateway {gateway} does not answer {}",
            self.0.addresses[0]
        ));
        Err(silent.with_remedy("check the cable and the VLAN, and that both addresses are in one network, or give --dst-mac"))
    }
}
