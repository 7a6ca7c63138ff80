//! A vhost-user back end's part of the connection state machine.

use std::time::{Duration, Instant};

use super::Options;
use super::session::{Effect, Inbound, Outbound, Session};
use crate::Result;
use crate::driver::{Host, Setup, Status};
use crate::drivers::common::offload::SegmentTotals;
use crate::drivers::common::peer::{Disconnect, Link, PeerDevice, Transport};
use crate::drivers::common::vhost_user::{Channel, Connector, Request};
use crate::header::MacAddr;

/// How long one front end's messages may keep the control thread from other ports.
const LONGEST_TURN: Duration = Duration::from_millis(25);

pub(super) struct BackEnd {
    options: Options,
    mac: MacAddr,
    connector: Connector,
    /// Whether the attached rings differ from those that the session describes.
    is_outdated: bool,
    segmented: SegmentTotals,
}

pub(super) fn open(options: Options, host: &Host) -> Result<PeerDevice<BackEnd>> {
    let (name, is_server) = (format!("vhost on {}", options.address), options.is_server);
    let transport = BackEnd {
        connector: Connector::open(options.address.clone(), is_server, options.access)?,
        mac: host.spare_mac(),
        is_outdated: false,
        segmented: SegmentTotals::default(),
        options,
    };
    Ok(PeerDevice::new(transport, name, is_server))
}

impl Transport for BackEnd {
    type Reader = Inbound;
    type Writer = Outbound;
    type Connection = (Channel, Session);

    /// QEMU reconnects only if it was told to.
    const CONNECTS_WHILE_STOPPED: bool = true;

    fn start(&mut self, _: Setup<'_>) -> Result<()> {
        self.is_outdated = true;
        Ok(())
    }

    fn connect(&mut self, link: &mut Link<Self>) -> Option<Self::Connection> {
        Some((self.connector.connect(&mut link.log)?, Session::new(link.rings.alarm.clone())))
    }

    fn poll(
        &mut self,
        (channel, session): &mut Self::Connection,
        link: &mut Link<Self>,
    ) -> Result<(), Disconnect> {
        let until = Instant::now() + LONGEST_TURN;
        loop {
            let mut has_received = false;
            while Instant::now() < until
                && let Some(mut message) = channel.receive()?
            {
                let request = message.request()?;
                let effect = Effect::of(&request);
                if effect == Effect::NeedsDetach {
                    stop_rings(session, link, |number| match request {
                        Request::GetBase { ring } => ring == number,
                        _ => matches!(request, Request::ResetOwner),
                    });
                }
                has_received = true;
                self.is_outdated |= effect != Effect::None;
                let answer = session.handle(request, &self.options, &mut link.rings.interrupts);
                link.counts.unsealed_regions += std::mem::take(&mut session.unsealed_regions);
                if let Some(answer) = answer?.or(message.needs_reply().then_some(0)) {
                    channel.answer(&message, answer);
                }
            }
            // An answer promises that every request before it is in force.
            self.reattach(session, link)?;
            channel.flush()?;
            if !has_received || !channel.wait() {
                self.connector.refuse_others(&mut link.log);
                return Ok(());
            }
        }
    }

    fn disconnect(
        &mut self,
        (_, session): &mut Self::Connection,
        link: &mut Link<Self>,
        cause: Option<&Disconnect>,
    ) {
        stop_rings(session, link, |_| true);
        if cause.is_some_and(Disconnect::is_refusal) {
            session.signal_error();
        }
        cause.inspect(|cause| Connector::report(link, cause));
    }

    fn status(&self, connection: Option<&Self::Connection>) -> Status {
        let session = connection.map(|(_, session)| session).filter(|session| session.is_up());
        Status {
            link_up: session.is_some(),
            datapath: session.map(|session| session.features.datapath()),
            ..Status::up(self.mac)
        }
    }

    fn extra_counters(&self) -> Vec<(String, u64)> {
        self.segmented.counters()
    }
}

impl BackEnd {
    fn reattach(&mut self, session: &Session, link: &mut Link<Self>) -> Result<(), Disconnect> {
        if std::mem::take(&mut self.is_outdated) {
            link.drop_rings();
            if let Some(params) = &link.params {
                (link.rings.readers, link.rings.writers) =
                    session.rings(&params.pool, params.mtu, &mut self.segmented)?;
                link.attach();
            }
        }
        if session.is_up() {
            link.set_up();
        }
        Ok(())
    }
}

/// Detaches every ring, and counts the frames in the selected ones. A stopped port leaves unread frames to their sender.
fn stop_rings(session: &Session, link: &mut Link<BackEnd>, is_selected: impl Fn(u32) -> bool) {
    link.drop_rings();
    link.counts.left_in_rings += session.untaken(&is_selected);
    if let Some(queues) = link.queues.as_ref().filter(|_| link.rings.alarm.fault().is_none()) {
        queues.count_lost(session.abandon(is_selected));
    }
}
