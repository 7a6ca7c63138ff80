//! A vhost-user front end's part of the connection state machine.

use super::Options;
use super::handshake::Handshake;
use crate::Result;
use crate::driver::{Host, Setup, Status};
use crate::drivers::common::peer::{Disconnect, Link, PeerDevice, Reader, Transport};
use crate::drivers::common::unix::Access;
use crate::drivers::common::vhost_user::{Channel, Connector};
use crate::drivers::common::virtio::{self, Inbound, Outbound, QueueSizes};
use crate::header::MacAddr;

pub(super) struct FrontEndTransport {
    options: Options,
    mac: MacAddr,
    connector: Connector,
    /// What the port asks for, since it last started.
    sizes: Option<QueueSizes>,
}

pub(super) fn open(options: Options, host: &Host) -> Result<PeerDevice<FrontEndTransport>> {
    let (name, is_server) = (format!("virtio_user on {}", options.address), options.is_server);
    let transport = FrontEndTransport {
        connector: Connector::open(options.address.clone(), is_server, Access::default())?,
        mac: options.mac.unwrap_or(host.spare_mac()),
        sizes: None,
        options,
    };
    Ok(PeerDevice::new(transport, name, is_server))
}

impl Transport for FrontEndTransport {
    type Reader = Inbound;
    type Writer = Outbound;
    type Connection = (Channel, Handshake);

    const MAPS_PEER_MEMORY: bool = false;

    fn start(&mut self, Setup { port, pool, .. }: Setup<'_>) -> Result<()> {
        self.sizes = Some(self.options.sizes(port));
        virtio::check_buffers(port, pool, self.options.features)
    }

    fn connect(&mut self, link: &mut Link<Self>) -> Option<Self::Connection> {
        let mut channel = self.connector.connect(&mut link.log)?;
        let handshake = Handshake::begin(&mut channel, self.sizes?, self.options.features);
        Some((channel, handshake.map_err(|cause| Connector::report(link, &cause)).ok()?))
    }

    fn poll(
        &mut self,
        (channel, handshake): &mut Self::Connection,
        link: &mut Link<Self>,
    ) -> Result<(), Disconnect> {
        if link.is_up() {
            channel.receive()?.map_or(Ok(()), |_| Err(Disconnect::unexpected()))?;
        }
        // Each message moves the handshake on or ends it, so this loop is bounded.
        while !link.is_up() {
            channel.flush()?;
            channel.wait();
            let Some((message, params)) = channel.receive()?.zip(link.params.as_ref()) else {
                return Ok(());
            };
            if handshake.handle(&message, channel, params, &mut link.rings)? {
                link.attach();
                link.set_up();
            }
        }
        self.connector.refuse_others(&mut link.log);
        Ok(())
    }

    fn disconnect(
        &mut self,
        (channel, _): &mut Self::Connection,
        link: &mut Link<Self>,
        cause: Option<&Disconnect>,
    ) {
        channel.shut_down();
        let Some(cause) = cause else { return };
        Connector::report(link, cause);
        if !matches!(cause, Disconnect::HungUp) {
            link.detach_readers(true);
        }
    }

    fn holds_buffers(&self, (channel, _): &mut Self::Connection) -> bool {
        !channel.has_hung_up()
    }

    fn drained(link: &mut Link<Self>) {
        if link.rings.alarm.fault().is_none() {
            let unread: usize = link.rings.readers.iter_mut().map(Reader::abandon).sum();
            link.counts.missed += unread as u64;
            link.count_untaken();
        }
    }

    fn status(&self, connection: Option<&Self::Connection>) -> Status {
        Status {
            link_up: connection.is_some(),
            datapath: connection.map(|(_, handshake)| handshake.features.datapath()),
            ..Status::up(self.mac)
        }
    }
}
