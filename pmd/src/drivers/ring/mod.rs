//! `net_ring`: packet rings in memory. A lone port is a loopback; two that name the same rings are
//! the ends of a cable. Transmit queue N feeds receive queue N.

use std::collections::HashMap;
use std::sync::Arc;

use pollmode_mbuf::ring::{self, Consumer, Prefetch, Producer};
use pollmode_rxq::Waker;

use crate::base::error::OrCannot;
use crate::driver::{
    Arg, ArgKind, Args, Device, DeviceCounters, Driver, Handover, Host, Lease, Ledger, Lender,
    Needs, Predecessor, Queues, Receive, Setup, Status, Transmit,
};
use crate::header::MacAddr;
use crate::{Burst, Caches, DeviceSpec, DropReason, Error, PortConfig, Result, Sleeper};

const RINGS: u16 = 16;
const SLOTS: usize = 1024;

const NODE_ACTION: Arg = Arg::new(
    "nodeaction",
    ArgKind::Text("NAME:NODE:CREATE|ATTACH"),
    "be one end of the cable NAME; repeating the key makes more ports",
);

const WAKE: Arg = Arg::flag("wake", "have each send wake a receiver that sleeps");

pub(super) struct Ring;

impl Driver for Ring {
    fn name(&self) -> &'static str {
        "ring"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[NODE_ACTION, WAKE]
    }

    fn split(&self, device: DeviceSpec) -> Vec<DeviceSpec> {
        let (actions, common): (Vec<_>, Vec<_>) =
            device.args().partition(|(key, _)| *key == NODE_ACTION.name);
        if actions.len() < 2 {
            return vec![device];
        }
        let port = |(nth, action)| {
            let port = DeviceSpec::new(format!("{}_{nth}", device.name()));
            port.with_all(common.iter().chain([action]).copied())
        };
        actions.iter().enumerate().map(port).collect()
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        let is_paired_ring = action(args)?.is_some();
        let queues = Needs::queues(port.rx_queues.min(RINGS), port.tx_queues.min(RINGS));
        Ok(Needs {
            tx_packets: usize::from(queues.tx_queues) * SLOTS,
            is_internal: true,
            is_paired_ring,
            ..queues
        })
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        let ring = |_| {
            let waker = args.is_on(&WAKE).then(Waker::new).transpose().or_cannot("make a ring")?;
            let ((tx, rx), waker) = (ring::new(SLOTS), waker.map(Arc::new));
            Ok((
                Lender::new(End { ring: tx, waker: waker.clone() }),
                Lender::new(End { ring: rx, waker }),
            ))
        };
        let (producers, consumers): (_, Vec<_>) = (0..RINGS).map(ring).collect::<Result<_>>()?;
        let consumers = Consumers::new(consumers.into());
        if let Some((name, action)) = action(args)? {
            host.shared::<Cables>().connect(name, action, &consumers)?;
        }
        Ok(Box::new(RingDevice { mac: host.spare_mac(), producers, consumers }))
    }
}

#[derive(Clone, Copy)]
enum Action {
    Create,
    Attach,
}

fn action(args: &Args) -> Result<Option<(&str, Action)>> {
    let Some(text) = args.text(&NODE_ACTION) else { return Ok(None) };
    match *text.split(':').collect::<Vec<_>>() {
        [name, node, "CREATE"] if node.parse::<u32>().is_ok() => Ok(Some((name, Action::Create))),
        [name, node, "ATTACH"] if node.parse::<u32>().is_ok() => Ok(Some((name, Action::Attach))),
        _ => Err(Error::config(format!("`nodeaction={text}` is not valid"))
            .with_remedy(format!("expected `{NODE_ACTION}`"))),
    }
}

/// The rings that a port receives from. They are its own until a second port connects and they swap.
type Consumers = Arc<crossbeam::atomic::AtomicCell<Vec<Lender<End<Consumer>>>>>;

struct End<R> {
    ring: R,
    /// Optional, since it costs every send a fence.
    waker: Option<Arc<Waker>>,
}

/// The named cables of one runtime, each with its first port's rings while its other end is free.
#[derive(Default)]
struct Cables(HashMap<String, Option<Consumers>>);

impl Cables {
    fn connect(&mut self, name: &str, action: Action, own: &Consumers) -> Result<()> {
        match (self.0.get_mut(name).map(Option::take), action) {
            (None, Action::Create) => {
                drop(self.0.insert(name.to_owned(), Some(Consumers::clone(own))));
            }
            (Some(Some(other)), _) => own.store(other.swap(own.take())),
            (None, Action::Attach) => {
                let missing =
                    Error::config(format!("there are no rings named `{name}` to attach to"));
                return Err(missing.with_remedy("CREATE them in an earlier device"));
            }
            (Some(None), _) => {
                let full =
                    Error::config(format!("the rings named `{name}` already join two ports"));
                return Err(full.with_remedy("use another name"));
            }
        }
        Ok(())
    }
}

struct RingDevice {
    mac: MacAddr,
    producers: Vec<Lender<End<Producer>>>,
    consumers: Consumers,
}

impl Device for RingDevice {
    fn status(&mut self) -> Status {
        Status::up(self.mac)
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        let queues = usize::from(setup.needs.rx_queues);
        let receiver = |index| {
            let unread = Unread { rings: Consumers::clone(&self.consumers), index };
            Ok(Box::new(Receiver { end: unread.lend()?, unread, handover: setup.handover.clone() })
                as _)
        };
        let rx: Result<_> = (0..queues).map(receiver).collect();
        let tx = self.producers[..setup.needs.tx_queues.into()]
            .iter()
            .map(|ring| Ok(Box::new(ring.lend()?) as _));
        let made = Queues { rx: rx?, tx: tx.collect::<Result<_>>()? };
        // The packets are still in these rings, which are read again.
        setup
            .handover
            .take(|left: &Unread| Arc::ptr_eq(&left.rings, &self.consumers) && left.index < queues);
        Ok(made)
    }

    fn counters(&mut self) -> DeviceCounters {
        DeviceCounters::new(Some(0))
    }
}

struct Receiver {
    end: Lease<End<Consumer>>,
    unread: Unread,
    handover: Handover,
}

/// One of a port's rings, whose packets stay in it while the port restarts.
#[derive(Clone)]
struct Unread {
    rings: Consumers,
    index: usize,
}

impl Unread {
    fn lend(&self) -> Result<Lease<End<Consumer>>> {
        let rings = self.rings.take();
        let lease = rings[self.index].lend();
        self.rings.store(rings);
        lease
    }
}

impl Predecessor for Unread {
    fn abandon(&mut self, ledger: &Ledger) {
        if let Ok(mut end) = self.lend() {
            ledger.dropped(DropReason::Stopped, end.ring.discard());
        }
    }
}

impl Receive for Receiver {
    fn receive(&mut self, burst: &mut Burst, _: &mut Caches, _: &Ledger) {
        self.end.ring.receive(burst);
    }

    fn prefetch(&mut self, step: Prefetch, count: usize) -> bool {
        self.end.ring.prefetch(step, count)
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        match &self.end.waker {
            Some(waker) => waker.arm(sleeper),
            None => sleeper.back_off(),
        }
        if self.has_backlog() {
            sleeper.stay_awake();
        }
    }

    /// What is not read stays in the ring, and the sender sees it fill.
    fn is_patient(&self) -> bool {
        true
    }

    fn has_backlog(&self) -> bool {
        self.end.ring.waiting() > 0
    }

    fn close(&mut self, ledger: &Ledger) {
        if self.handover.is_restarting() {
            self.handover.leave(self.unread.clone());
        } else {
            ledger.dropped(DropReason::Stopped, self.end.ring.discard());
        }
    }
}

impl Transmit for Lease<End<Producer>> {
    fn transmit(&mut self, burst: &mut Burst, _: &mut Caches, ledger: &Ledger) {
        let offered = burst.tally().bytes;
        let End { ring, waker } = &mut **self;
        let packets = ring.send(burst);
        ledger.passed(packets, offered - burst.tally().bytes);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    fn offloads(&self) -> crate::Flags {
        crate::Flags::TRUNCATED
    }
}
