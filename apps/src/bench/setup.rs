//! Opening, starting and probing the ports for trials.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use pollmode::pace::Timer;
use pollmode::{Config, DeviceSpec, Error, PortConfig, Result, Runtime};

use super::method::Method;
use super::options::Options;
use super::results::Percentiles;
use super::stamp::Stamp;
use super::tester::{PortTester, Side};
use super::trial::{Amount, Offer, Purpose, Stop, Tester};
use crate::signals::Interruption;
use crate::traffic::{self, Destinations, Endpoints, IpHost, Size};

/// Deep enough that a short stall of our receiver loses nothing.
const RX_DEPTH: u32 = 4096;

/// A device may flood or mirror a frame, but not this often.
const MOST_COPIES: u64 = 16;

/// What the testers of a run share: the one on real ports, and the one that measures the latency floor.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub method: &'a Method,
    pub endpoints: Endpoints,
    /// Those of the frames that go forward, if they have several.
    pub destinations: Option<&'a Destinations>,
    pub cpus: &'a [usize],
    pub queues: u16,
    pub timer: Timer,
    pub interruption: &'a Interruption,
}

impl<'a> Setup<'a> {
    /// Opens the devices, and refuses any size that they cannot carry. Nothing is started.
    pub fn open(&self, devices: &[&DeviceSpec], config: Config) -> Result<Runtime> {
        let mut port = PortConfig::default();
        (port.rx_queues, port.tx_queues, port.rx_depth) =
            (self.queues, self.queues, Some(RX_DEPTH));
        let longest = self.longest();
        let devices: Vec<_> = devices.iter().map(|&device| (device, port.clone())).collect();
        let runtime = traffic::open(&devices, longest, &self.endpoints, config)?;
        self.check_fit(&runtime).map(|()| runtime)
    }

    fn longest(&self) -> usize {
        let Method { sizes, least_size, .. } = self.method;
        sizes.iter().flat_map(|size| size.cycle(*least_size)).max().unwrap_or(*least_size)
    }

    fn check_fit(&self, runtime: &Runtime) -> Result<()> {
        let check = |port| traffic::check_fit(port, self.longest(), &self.endpoints);
        runtime.ports().iter().try_for_each(check)
    }

    /// Starts the ports, and finds the next hops.
    pub fn connect(&self, runtime: Runtime, options: &Options) -> Result<PortTester<'a>> {
        let mut tester = self.start(runtime)?;
        let macs: Vec<_> = tester.sides.iter().map(|side| side.port.info().mac).collect();
        let source = options.flow.src_mac.unwrap_or(macs[0]);
        let destination =
            options.flow.dst_mac.or(macs.get(1).copied()).unwrap_or(self.endpoints.macs[1]);
        let ways = [
            (self.endpoints, [source, destination], options.flow.gateway),
            (self.endpoints.reversed(), [macs[macs.len() - 1], source], options.rx_gateway),
        ];
        for (side, (endpoints, macs, gateway)) in tester.sides.iter_mut().zip(ways) {
            side.endpoints = Endpoints { macs, ..endpoints };
            if let Some(gateway) = gateway {
                side.endpoints.macs[1] = IpHost(side.endpoints).resolve(
                    gateway,
                    &mut side.rx,
                    &mut side.tx[0],
                    &side.pool,
                    self.interruption,
                )?;
            }
        }
        Ok(tester)
    }

    fn start(&self, runtime: Runtime) -> Result<PortTester<'a>> {
        traffic::start(&runtime, self.interruption)?;
        // A link may know its MTU only once it is up.
        self.check_fit(&runtime)?;
        // Never 0, which a payload of zeros would have.
        let run =
            (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros() as u16).max(1);
        let stamp = Stamp { run, trial: 0, stream: 0, sequence: 0, sent: 0 };
        let sides = runtime.ports().iter().map(|port| Side::new(port, self.endpoints));
        let mut sides: Vec<_> = sides.collect::<Result<_>>()?;
        sides[0].destinations = self.destinations.cloned();
        Ok(PortTester { sides, runtime, setup: *self, stamp, delay: Duration::ZERO })
    }

    /// The latency of the tool alone: the same workers, through a ring in memory.
    pub fn floor(&self) -> Result<Option<Percentiles>, Stop> {
        let size = Size::Bytes(self.method.least_size.max(64) as u16);
        let method = Method {
            sizes: vec![size],
            rest: Duration::ZERO,
            learn: Duration::ZERO,
            directions: &["round trip"],
            ..self.method.clone()
        };
        let (loopback, mut config) =
            (Setup { method: &method, queues: 1, ..*self }, Config::default());
        config.memory.hugepages = pollmode::Hugepages::Never;
        let mut tester =
            loopback.start(loopback.open(&[&DeviceSpec::new("net_ring0")], config)?)?;
        let offer = Offer::timed(size, 1e5, Duration::from_millis(100));
        let trial = tester.run(&Offer { purpose: Purpose::Latency, ..offer })?;
        let latencies = trial.per_direction[0].latencies.as_ref();
        Ok(latencies.and_then(|latencies| Percentiles::of(&latencies.since_sent)))
    }
}

/// Fails unless frames of each length in `sizes` come through.
pub fn probe(
    tester: &mut PortTester<'_>,
    sizes: &[Size],
    others_have_come: bool,
) -> Result<(), Stop> {
    let least = tester.setup.method.least_size;
    // The shortest go first, even if they are not asked for, to tell a small MTU from a dead path.
    let mut lengths = BTreeSet::from([least.max(64)]);
    lengths.extend(sizes.iter().flat_map(|size| size.cycle(least)));
    lengths.into_iter().enumerate().try_for_each(|(nth, length)| {
        probe_length(tester, Size::Bytes(length as u16), others_have_come || nth > 0)
    })
}

/// Fails unless some of a few slow frames of `size` come through, each way.
fn probe_length(
    tester: &mut PortTester<'_>,
    size: Size,
    others_have_come: bool,
) -> Result<(), Stop> {
    let offer = Offer { size, rate: 500.0, amount: Amount::Frames(24), purpose: Purpose::Probe };
    // The first may only teach the device its neighbours.
    let mut trial = tester.run(&offer)?;
    if trial.per_direction.iter().any(|stats| stats.received == 0) {
        trial = tester.run(&offer)?;
    }
    // A device that mirrors makes as many copies at any rate. A loop makes more, the more time it has.
    if trial.per_direction.iter().any(|stats| stats.duplicates > stats.sent) {
        trial = tester.run(&Offer { rate: 10.0, amount: Amount::Frames(8), ..offer })?;
    }
    if let Some(stats) =
        trial.per_direction.iter().find(|stats| stats.duplicates > MOST_COPIES * stats.sent)
    {
        let looped = Error::runtime(format!(
            "{} frames were sent, and {} copies of them arrived",
            stats.sent, stats.duplicates
        ));
        return Err(looped.with_remedy("check for a loop, and that --rx is not a port that makes up frames, as net_null does").into());
    }
    let mut ways = trial.per_direction.iter().zip(tester.setup.method.directions);
    let Some((stats, direction)) = ways.find(|(stats, _)| stats.received == 0) else {
        return Ok(());
    };
    let (cause, remedy) = if stats.sent == 0 {
        (
            format!("the port sent none of the frames ({direction})"),
            "check its link, and that the far end receives",
        )
    } else if others_have_come {
        (
            format!("frames of {size} bytes do not come back ({direction}), although others did"),
            "check the device's MTU, and that it is still running",
        )
    } else {
        (
            format!(
                "nothing came back ({direction}): {} frames were sent, and {} foreign ones arrived",
                stats.sent, stats.foreign
            ),
            "check the cables, that the device forwards from --tx to --rx, the VLAN, and --dst-mac or, for a router, --gateway",
        )
    };
    Err(Error::runtime(cause).with_remedy(remedy).into())
}
