//! Refusing packets, and telling their senders why.

use super::addresses::Addresses;
use crate::header::{FragmentError, Frame, IcmpError, TunnelError};
use crate::lookup::FlowTableFull;
use crate::meter::TokenBucket;
use crate::{Mbuf, PortId, Worker};

/// As in Linux.
const ERRORS_A_SECOND: u64 = 1000;
const ERRORS_AT_ONCE: u64 = 50;

/// Why a packet goes no further: a reason to count it under, and perhaps an error for its sender.
/// `?` makes one of either, and [`Host::refuse`](super::Host::refuse) carries it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    reason: &'static str,
    error: Option<IcmpError>,
}

impl Refusal {
    /// One that sends `error`, and counts under a `reason` of your own.
    pub fn new(reason: &'static str, error: IcmpError) -> Self {
        Self { reason, error: Some(error) }
    }
}

impl From<IcmpError> for Refusal {
    #[inline]
    fn from(error: IcmpError) -> Self {
        Self::new(error.name(), error)
    }
}

macro_rules! silent {
    ($($cause:ty),*) => {$(
        impl From<$cause> for Refusal {
            #[inline]
            fn from(cause: $cause) -> Self {
                Self { reason: cause.into(), error: None }
            }
        }
    )*};
}

silent!(&'static str, FlowTableFull, FragmentError, TunnelError);

/// One worker's allowance of errors.
#[derive(Clone, Debug)]
pub(super) struct ErrorLimits {
    /// Apart, so that a flood of other errors cannot stall connections that wait to learn their path's MTU.
    too_big: TokenBucket,
    others: TokenBucket,
}

impl ErrorLimits {
    pub(super) fn new() -> Self {
        let bucket = TokenBucket::new(ERRORS_A_SECOND, ERRORS_AT_ONCE);
        Self { too_big: bucket.clone(), others: bucket }
    }

    /// Discards `packet`, which came from `input`, and sends any error back there.
    pub(super) fn refuse(
        &mut self,
        own: &Addresses,
        input: PortId,
        mut packet: Mbuf,
        refusal: Refusal,
        worker: &mut Worker,
    ) {
        if let Some(error) = refusal.error {
            self.report(own, input, &mut packet, error, worker);
        }
        worker.discard(packet, refusal.reason);
    }

    fn report(
        &mut self,
        own: &Addresses,
        input: PortId,
        packet: &mut Mbuf,
        error: IcmpError,
        worker: &mut Worker,
    ) -> Option<()> {
        let headers = packet.parse().ok()?;
        let (sender, destination) =
            headers.five_tuple().map(|flow| (flow.source.ip(), flow.destination.ip()))?;
        if own.is_broadcast(sender) || own.is_broadcast(destination) || own.contains(sender) {
            return None;
        }
        let is_bridged = own.of(input).next().is_none();
        let source = if is_bridged || own.contains(destination) {
            destination
        } else {
            own.source_for(input, sender)?
        };
        let frame = Frame::icmp_error(error, source, &headers)
            .filter(|_| crate::header::is_unicast(source))?;
        let bucket = if matches!(error, IcmpError::TooBig(_)) {
            &mut self.too_big
        } else {
            &mut self.others
        };
        if bucket.take(1, worker.now()) {
            worker.send_frame(input, &frame);
            worker.count("icmp_errors", 1);
        } else {
            worker.count("icmp_errors_withheld", 1);
        }
        Some(())
    }
}
