//! The connection that a packet belongs to, ICMP included, and translating its ends as a NAT does.

use std::net::SocketAddr;

use super::icmp::echo_kinds;
use super::{FiveTuple, Headers, ParsedBurst, Storage, StorageMut, protocol};

impl<B: Storage> Headers<B> {
    /// The five-tuple of the connection that the packet belongs to, in the packet's own direction.
    ///
    /// | Packet | Gives |
    /// | --- | --- |
    /// | TCP or UDP | Its [`five_tuple`](Self::five_tuple) |
    /// | An echo | Its addresses. The asker's port is the identifier, and the other is 0 |
    /// | An ICMP error | The connection that it [quotes](Self::quoted), reversed, if the error goes to that packet's sender |
    ///
    /// Any other packet has none, nor has a later fragment.
    #[inline(always)]
    pub fn connection(&self) -> Option<FiveTuple> {
        match self.layout.network?.ports() {
            Some(_) => self.five_tuple(),
            None => self.icmp_connection(),
        }
    }

    #[inline(never)]
    fn icmp_connection(&self) -> Option<FiveTuple> {
        let Some(quoted) = self.quoted() else { return self.echo_connection() };
        let flow = match quoted.layout.network?.ports() {
            Some(_) => quoted.five_tuple(),
            None => quoted.echo_connection(),
        }?;
        (flow.source.ip() == self.five_tuple()?.destination.ip()).then(|| flow.reversed())
    }

    fn echo_connection(&self) -> Option<FiveTuple> {
        let (id, mut flow) = (self.echo_id()?, self.five_tuple()?);
        if self.is_echo_request() { &mut flow.source } else { &mut flow.destination }.set_port(id);
        Some(flow)
    }

    fn is_echo_request(&self) -> bool {
        self.icmp()
            .zip(self.layout.network)
            .is_some_and(|(icmp, ip)| icmp.kind == echo_kinds(ip.version)[0])
    }
}

impl<B: StorageMut> Headers<B> {
    /// Makes `source` that end of the packet's [connection](Self::connection), and keeps every checksum right. An error
    /// then comes from that address. Returns `false`, changing nothing, if there is no connection of that IP version.
    #[inline(always)]
    #[must_use]
    pub fn translate_source(&mut self, source: SocketAddr) -> bool {
        self.set_source(source) || self.translate_icmp(source, true)
    }

    /// Likewise the destination.
    #[inline(always)]
    #[must_use]
    pub fn translate_destination(&mut self, destination: SocketAddr) -> bool {
        self.set_destination(destination) || self.translate_icmp(destination, false)
    }

    #[inline(never)]
    fn translate_icmp(&mut self, end: SocketAddr, is_source: bool) -> bool {
        if self.icmp_connection().is_none_or(|flow| flow.source.is_ipv4() != end.is_ipv4()) {
            return false;
        }
        // The quoted packet went the other way.
        self.edit_quoted(|quoted| quoted.set_end(end, !is_source));
        self.set_end(end, is_source)
    }

    /// Sets the address, and the port or identifier if that end has one.
    fn set_end(&mut self, end: SocketAddr, is_source: bool) -> bool {
        let _ = if self.echo_id().is_some() {
            self.is_echo_request() == is_source && self.set_echo_id(end.port())
        } else if is_source {
            self.set_source_port(end.port())
        } else {
            self.set_destination_port(end.port())
        };
        if is_source { self.set_source_ip(end.ip()) } else { self.set_destination_ip(end.ip()) }
    }
}

impl<'a> ParsedBurst<'a> {
    /// The [connection](Headers::connection) of each packet, to make keys of.
    #[inline(always)]
    pub fn connections(self) -> impl Iterator<Item = Option<FiveTuple>> + use<'a> {
        let (packets, results) = self.view();
        packets.iter().zip(results.keys()).enumerate().map(
            #[inline(always)]
            |(row, (packet, key))| {
                let layout = results.layout(row);
                if layout.is_datagram() && matches!(key.protocol, protocol::TCP | protocol::UDP) {
                    return key.five_tuple();
                }
                std::hint::cold_path();
                Headers { bytes: packet.data(), layout: layout.unpack().ok()? }.connection()
            },
        )
    }
}
